# Model-written and model-labelled. An item is a text, then the value of each field in order.
# Every free string is a stretch of its text.

- name: ferries
  ask: Extract the details of the crossing as JSON.
  form: Use the keys ship, port, passengers and email. Use null for a value that is not given.
  fields:
    ship: {type: string, description: The ship's name}
    port: {type: [string, "null"], description: The port it left from}
    passengers: {type: [integer, "null"], description: How many were on board}
    email: {type: [string, "null"], description: "The contact address, or null if none is given"}
  items:
    - ["The ferry Marigold left Oban at noon with 41 passengers.", Marigold, Oban, 41, null]
    - ["The ferry Kittiwake sailed from Dover with 230 passengers.", Kittiwake, Dover, 230, null]
    - ["The Aurora left Bergen with 88 passengers. Write to deck@aurora.no.", Aurora, Bergen, 88, deck@aurora.no]
    - ["Contact info@selkie.org about the Selkie, which left Ullapool with 19 passengers.", Selkie, Ullapool, 19, info@selkie.org]
    - ["The ferry Halcyon left Piraeus this morning.", Halcyon, Piraeus, null, null]
    - ["After a delay, the Petrel departed from Calais.", Petrel, Calais, null, null]
    - ["The Corona is at sea with 312 passengers.", Corona, null, 312, null]
    - ["There are 57 passengers aboard the ferry Juniper.", Juniper, null, 57, null]
    - ["The Fulmar left Kiel today. Bookings: tickets@fulmar.de.", Fulmar, Kiel, null, tickets@fulmar.de]
    - ["Mail crew@osprey.ie about the Osprey, just out of Cork.", Osprey, Cork, null, crew@osprey.ie]
    - ["With 6 passengers, the little Wren left Mallaig at 7.", Wren, Mallaig, 6, null]
    - ["At 9 the Valkyrie took 640 passengers out of Oslo.", Valkyrie, Oslo, 640, null]
    - ["The ferry Blue Heron left Seattle for Bremerton with 150 passengers.", Blue Heron, Seattle, 150, null]
    - ["The Silver Fern sailed from Wellington to Picton with 402 passengers.", Silver Fern, Wellington, 402, null]
    - ["The ferry Tern is being repaired.", Tern, null, null, null]
    - ["Nobody has heard from the ferry Albatross.", Albatross, null, null, null]
    - ["The Calypso carries 75 passengers; questions go to help@calypso.gr.", Calypso, null, 75, help@calypso.gr]
    - ["The Meridian has 128 passengers, says purser@meridian.com.", Meridian, null, 128, purser@meridian.com]
    - ["Out of Genoa came the Stella with 905 passengers (ops@stella.it).", Stella, Genoa, 905, ops@stella.it]
    - ["From Tallinn, the Viktoria set off with 33 passengers (kai@viktoria.ee).", Viktoria, Tallinn, 33, kai@viktoria.ee]

- name: people
  ask: Extract the person as JSON.
  form: Use the keys name, age, city and phone. Use null for a value that is not given.
  fields:
    name: {type: string, description: The full name}
    age: {type: [integer, "null"], description: In years}
    city: {type: [string, "null"], description: Where the person lives}
    phone: {type: [string, "null"], description: "The phone number, or null if none is given"}
  items:
    - ["Nadia Okafor, 34, lives in Leeds.", Nadia Okafor, 34, Leeds, null]
    - ["Tomas Brandt is 58 and lives in Hamburg.", Tomas Brandt, 58, Hamburg, null]
    - ["Call Priya Nair in Mumbai on 555-0142.", Priya Nair, null, Mumbai, 555-0142]
    - ["Liam Foster of Denver can be reached at 555-0177.", Liam Foster, null, Denver, 555-0177]
    - ["Yuki Mori just turned 27.", Yuki Mori, 27, null, null]
    - ["At 81, Edith Crane still swims daily.", Edith Crane, 81, null, null]
    - ["Omar Haddad (45, Cairo) left his number: 555-0109.", Omar Haddad, 45, Cairo, 555-0109]
    - ["Sofia Reyes, aged 22, from Madrid, phone 555-0163.", Sofia Reyes, 22, Madrid, 555-0163]
    - ["We met Hugo Lambert, a baker who lives in Lyon.", Hugo Lambert, null, Lyon, null]
    - ["Ingrid Solberg teaches music at home in Oslo.", Ingrid Solberg, null, Oslo, null]
    - ["Please thank Marcus Webb for the flowers.", Marcus Webb, null, null, null]
    - ["The prize went to Chloe Dunn.", Chloe Dunn, null, null, null]
    - ["Ravi Shah is 39. His phone number is 555-0188.", Ravi Shah, 39, null, 555-0188]
    - ["Ring 555-0121 for Greta Lind, who is 63.", Greta Lind, 63, null, 555-0121]
    - ["Born in Rome, Paolo Ricci, 50, now lives in Boston.", Paolo Ricci, 50, Boston, null]
    - ["Mei Lin, 31, moved from Taipei to Toronto.", Mei Lin, 31, Toronto, null]
    - ["Anna Kovacs has 3 cats and a flat in Budapest.", Anna Kovacs, null, Budapest, null]
    - ["Felix Adler has run 12 marathons and lives in Vienna.", Felix Adler, null, Vienna, null]
    - ["Chicago resident Dana Price, 47, answers on 555-0150.", Dana Price, 47, Chicago, 555-0150]
    - ["The 19-year-old Sean Doyle lives in Dublin; dial 555-0134.", Sean Doyle, 19, Dublin, 555-0134]

- name: orders
  ask: Extract the order as JSON.
  form: Use the keys product, quantity, price and coupon. Use null for a value that is not given.
  fields:
    product: {type: string, description: What was ordered}
    quantity: {type: [integer, "null"], description: How many}
    price: {type: [number, "null"], description: The price of one}
    coupon: {type: [string, "null"], description: "The coupon code, or null if none is given"}
  items:
    - ["Send 3 notebooks at $4.50 each.", notebooks, 3, 4.5, null]
    - ["I want 12 candles for $2 each.", candles, 12, 2, null]
    - ["Order 2 lamps at $35 each with coupon GLOW10.", lamps, 2, 35, GLOW10]
    - ["Use code SAVE5 on 6 mugs at $7.25 each.", mugs, 6, 7.25, SAVE5]
    - ["Please ship 40 envelopes.", envelopes, 40, null, null]
    - ["We need 8 chairs by Friday.", chairs, 8, null, null]
    - ["I'd like some socks at $3.99 a pair.", socks, null, 3.99, null]
    - ["Add batteries to my basket; they cost $1.20 each.", batteries, null, 1.2, null]
    - ["Buy 5 towels and apply the coupon DRY20.", towels, 5, null, DRY20]
    - ["With voucher SPRING, get me 9 tulips.", tulips, 9, null, SPRING]
    - ["At $120 apiece, 4 tyres will do.", tyres, 4, 120, null]
    - ["For $0.80 each I'll take 25 stamps.", stamps, 25, 0.8, null]
    - ["Could you order pencils?", pencils, null, null, null]
    - ["We have run out of napkins, so order more.", napkins, null, null, null]
    - ["Coupon FREESHIP: 7 plates, $6 each.", plates, 7, 6, FREESHIP]
    - ["10 cables, unit price $9.99, promo code WIRED.", cables, 10, 9.99, WIRED]
    - ["Deliver 15 bricks to door 22, at $1.10 each.", bricks, 15, 1.1, null]
    - ["Room 301 asks for 2 pillows at $18 each.", pillows, 2, 18, null]
    - ["I have the coupon TEA15 for teapots.", teapots, null, null, TEA15]
    - ["Order gloves with the code WARM30.", gloves, null, null, WARM30]

- name: meetings
  ask: Extract the meeting as JSON.
  form: >-
    Use the keys host, day, room and online (true or false). Use null for a value that is not given.
  fields:
    host: {type: [string, "null"], description: Who hosts it}
    day:
      enum: [Monday, Tuesday, Wednesday, Thursday, Friday, null]
      description: The day of the week
    room: {type: [string, "null"], description: "The room's name, or null if none is given"}
    online: {type: boolean, description: Whether it is a video call}
  items:
    - ["Carla hosts the review on Monday in room Atlas.", Carla, Monday, Atlas, false]
    - ["On Thursday, Ben hosts the planning in room Cedar.", Ben, Thursday, Cedar, false]
    - ["Imran hosts an online call on Tuesday.", Imran, Tuesday, null, true]
    - ["Join Freya's video call this Friday.", Freya, Friday, null, true]
    - ["The team meets in person on Wednesday in room Orion.", null, Wednesday, Orion, false]
    - ["There is a meeting in room Maple on Monday.", null, Monday, Maple, false]
    - ["Jonas will host an online meeting soon.", Jonas, null, null, true]
    - ["Lucia is hosting a video call; no date yet.", Lucia, null, null, true]
    - ["Noor hosts a workshop in room Delta.", Noor, null, Delta, false]
    - ["Come to room Willow, where Peter is hosting.", Peter, null, Willow, false]
    - ["The online briefing is on Thursday.", null, Thursday, null, true]
    - ["A video call is set for Wednesday.", null, Wednesday, null, true]
    - ["Hosted by Grace, face to face, on Friday.", Grace, Friday, null, false]
    - ["Victor hosts us in person on Tuesday.", Victor, Tuesday, null, false]
    - ["Moved from Monday to Friday: Elena's meeting in room Birch.", Elena, Friday, Birch, false]
    - ["Not Tuesday but Thursday: Sam hosts in room Vega.", Sam, Thursday, Vega, false]
    - ["Wednesday's webinar is hosted online by Akira.", Akira, Wednesday, null, true]
    - ["Monday's stand-up is online, with Tara as host.", Tara, Monday, null, true]
    - ["Room Lotus is booked for a meeting.", null, null, Lotus, false]
    - ["The interview takes place in room Summit.", null, null, Summit, false]

- name: books
  ask: Extract the book as JSON.
  form: Use the keys title, author, year and publisher. Use null for a value that is not given.
  fields:
    title: {type: string}
    author: {type: [string, "null"], description: Who wrote it}
    year: {type: [integer, "null"], description: When it came out}
    publisher: {type: [string, "null"], description: "The publisher, or null if none is given"}
  items:
    - ["Salt and Ember by Mira Voss came out in 2011.", Salt and Ember, Mira Voss, 2011, null]
    - ["In 1987 Colin Thorpe wrote Winter Orchard.", Winter Orchard, Colin Thorpe, 1987, null]
    - ["Glass Harbor, by Ida Quill, was published by Lantern Press in 2003.", Glass Harbor, Ida Quill, 2003, Lantern Press]
    - ["Redwing Books published Paper Tigers by Noel Marsh in 1996.", Paper Tigers, Noel Marsh, 1996, Redwing Books]
    - ["I am reading Quiet Engines by Ruth Amari.", Quiet Engines, Ruth Amari, null, null]
    - ["Dev Patil is the author of Monsoon Ledger.", Monsoon Ledger, Dev Patil, null, null]
    - ["The novel Hollow Crown Road appeared in 1974.", Hollow Crown Road, null, 1974, null]
    - ["The book Amber Skies dates from 2019.", Amber Skies, null, 2019, null]
    - ["Copper Moon is new from Tidewater House.", Copper Moon, null, null, Tidewater House]
    - ["Foxglove Editions is the publisher of Night Ferry.", Night Ferry, null, null, Foxglove Editions]
    - ["Have you read the book Small Comets?", Small Comets, null, null, null]
    - ["My copy of Iron Lullaby fell apart.", Iron Lullaby, null, null, null]
    - ["Stone Letters, 412 pages, by Hana Weiss, 2008.", Stone Letters, Hana Weiss, 2008, null]
    - ["Leo Barros wrote the 260 pages of Dry Season in 2015.", Dry Season, Leo Barros, 2015, null]
    - ["Northgate Press prints Tin Garden by Opal Reed.", Tin Garden, Opal Reed, null, Northgate Press]
    - ["Far Lanterns by Emil Sand is published by Juno Books.", Far Lanterns, Emil Sand, null, Juno Books]
    - ["Wild Arithmetic (Kestrel Press, 1999) is out of print.", Wild Arithmetic, null, 1999, Kestrel Press]
    - ["In 2021 Harbor Lane Books released Second Frost.", Second Frost, null, 2021, Harbor Lane Books]
    - ["Zara Kent's Blue Almanac was issued in 1965 by Oak House.", Blue Almanac, Zara Kent, 1965, Oak House]
    - ["Otto Finch, Broken Compass, Beacon Hill Press, 1982.", Broken Compass, Otto Finch, 1982, Beacon Hill Press]

- name: incidents
  ask: Extract the incident as JSON.
  form: >-
    Use the keys service, status_code, ticket and resolved (true or false). Use null for a value
    that is not given.
  fields:
    service: {type: string, description: The service's name}
    status_code: {type: [integer, "null"], description: The HTTP status}
    ticket: {type: [string, "null"], description: "The ticket's id, or null if none is given"}
    resolved: {type: boolean, description: Whether it is fixed}
  items:
    - ["The billing service returned 500. It is fixed now.", billing, 500, null, true]
    - ["The search service gave 503 errors and has been fixed.", search, 503, null, true]
    - ["The login service still returns 401; see ticket OPS-17.", login, 401, OPS-17, false]
    - ["Ticket INC-204: the upload service keeps failing with 413.", upload, 413, INC-204, false]
    - ["The mailer service is down and nobody knows why.", mailer, null, null, false]
    - ["The export service is still very slow.", export, null, null, false]
    - ["We resolved ticket SRE-9 about the cache service.", cache, null, SRE-9, true]
    - ["The payments service is healthy again, which closes ticket PAY-88.", payments, null, PAY-88, true]
    - ["Users get 404 from the images service right now.", images, 404, null, false]
    - ["A 502 is coming from the gateway service; we are looking into it.", gateway, 502, null, false]
    - ["Fixed: 429 from the quota service (ticket API-31).", quota, 429, API-31, true]
    - ["Resolved ticket WEB-560, the 403 in the admin service.", admin, 403, WEB-560, true]
    - ["The backup service crashed, but a restart fixed it.", backup, null, null, true]
    - ["The outage of the chat service is over.", chat, null, null, true]
    - ["For 20 minutes now the checkout service has answered 504.", checkout, 504, null, false]
    - ["All 3 replicas of the catalog service return 500.", catalog, 500, null, false]
    - ["Ticket DB-42 is open: the reports service hangs.", reports, null, DB-42, false]
    - ["The sync service drops data, as open ticket SYN-7 says.", sync, null, SYN-7, false]
    - ["The 400 errors of the forms service were resolved overnight.", forms, 400, null, true]
    - ["We patched the maps service, so its 410 errors are gone.", maps, 410, null, true]
