# Model-written and model-labelled. An item is a request, the tool, then each argument in order.
# Every free string is a stretch of its request.

- name: assistant
  tools:
    get_weather: {description: The forecast, arguments: {city: {type: string}}}
    set_timer: {description: Start a countdown, arguments: {minutes: {type: integer}}}
    play_music: {description: Play an artist's songs, arguments: {artist: {type: string}}}
    call_contact: {description: Phone someone, arguments: {person: {type: string}}}
  items:
    - ["What is the weather in Lisbon?", get_weather, Lisbon]
    - ["Will it rain in Glasgow?", get_weather, Glasgow]
    - ["Do I need a coat in Helsinki?", get_weather, Helsinki]
    - ["How hot is it in Nairobi today?", get_weather, Nairobi]
    - ["Give me the forecast for Quito.", get_weather, Quito]
    - ["Is it snowing in Sapporo?", get_weather, Sapporo]
    - ["Set a timer for 10 minutes.", set_timer, 10]
    - ["Count down 45 minutes.", set_timer, 45]
    - ["Tell me when 3 minutes have passed.", set_timer, 3]
    - ["The pasta needs 12 minutes.", set_timer, 12]
    - ["Wake me in 20 minutes.", set_timer, 20]
    - ["Start a 5 minute timer.", set_timer, 5]
    - ["Play something by Mozart.", play_music, Mozart]
    - ["I want to hear Chopin.", play_music, Chopin]
    - ["Put on some Vivaldi.", play_music, Vivaldi]
    - ["Let's listen to Debussy.", play_music, Debussy]
    - ["Call Martha.", call_contact, Martha]
    - ["Get Daniel on the phone.", call_contact, Daniel]
    - ["I need to speak to Aisha.", call_contact, Aisha]
    - ["Ring Oliver for me.", call_contact, Oliver]

- name: files
  tools:
    file_read: {description: Show a file, arguments: {path: {type: string}}}
    file_delete: {description: Remove a file, arguments: {path: {type: string}}}
    file_rename:
      description: Give a file a new name
      arguments: {path: {type: string}, new_path: {type: string}}
    file_search:
      description: Find files that hold a word
      arguments:
        word: {type: string}
        limit: {type: [integer, "null"], description: "The most results, or null if not given"}
  items:
    - ["Show me notes.txt.", file_read, notes.txt]
    - ["What is in config.yaml?", file_read, config.yaml]
    - ["Open report.md.", file_read, report.md]
    - ["Read main.py to me.", file_read, main.py]
    - ["Delete old.log.", file_delete, old.log]
    - ["Get rid of draft.doc.", file_delete, draft.doc]
    - ["Remove temp.csv.", file_delete, temp.csv]
    - ["Erase photo.png.", file_delete, photo.png]
    - ["Rename a.txt to b.txt.", file_rename, a.txt, b.txt]
    - ["Change the name of data.csv to sales.csv.", file_rename, data.csv, sales.csv]
    - ["plan.md should be called roadmap.md.", file_rename, plan.md, roadmap.md]
    - ["Rename test.js as app.js.", file_rename, test.js, app.js]
    - ["Find files that mention invoice.", file_search, invoice, null]
    - ["Search for the word budget.", file_search, budget, null]
    - ["Which files contain TODO?", file_search, TODO, null]
    - ["Look for files with the word password.", file_search, password, null]
    - ["Find at most 5 files with the word error.", file_search, error, 5]
    - ["Search for holiday and give 3 results.", file_search, holiday, 3]
    - ["List 10 files that contain contract.", file_search, contract, 10]
    - ["Search for recipe, limit 2.", file_search, recipe, 2]

- name: travel
  tools:
    book_flight:
      description: Buy a plane ticket
      arguments:
        destination: {type: string}
        origin: {type: [string, "null"], description: "Where it starts, or null if not given"}
    book_hotel:
      description: Reserve a room
      arguments:
        city: {type: string}
        nights: {type: [integer, "null"], description: "How many, or null if not given"}
    cancel_booking: {description: Undo a booking, arguments: {reference: {type: string}}}
  items:
    - ["Book a flight from Paris to Tokyo.", book_flight, Tokyo, Paris]
    - ["I need to fly to Lima from Miami.", book_flight, Lima, Miami]
    - ["Get me a plane ticket to Athens.", book_flight, Athens, null]
    - ["I want to fly to Seoul.", book_flight, Seoul, null]
    - ["Find a flight out of Berlin to Dublin.", book_flight, Dublin, Berlin]
    - ["Fly me from Sydney to Auckland.", book_flight, Auckland, Sydney]
    - ["A flight to Nairobi, please.", book_flight, Nairobi, null]
    - ["Put me on the next plane to Zurich.", book_flight, Zurich, null]
    - ["Book a hotel in Prague for 3 nights.", book_hotel, Prague, 3]
    - ["I need a room in Porto for 2 nights.", book_hotel, Porto, 2]
    - ["Reserve a hotel in Kyoto.", book_hotel, Kyoto, null]
    - ["Find me somewhere to sleep in Milan.", book_hotel, Milan, null]
    - ["7 nights in a Bangkok hotel, please.", book_hotel, Bangkok, 7]
    - ["I am staying 4 nights in Oslo and need a bed.", book_hotel, Oslo, 4]
    - ["Get me a room in Havana.", book_hotel, Havana, null]
    - ["I would like a hotel in Geneva.", book_hotel, Geneva, null]
    - ["Cancel booking XK42.", cancel_booking, XK42]
    - ["I cannot travel, so drop reservation PL907.", cancel_booking, PL907]
    - ["Please cancel my hotel, reference H5531.", cancel_booking, H5531]
    - ["Call off my flight with the reference ZT88.", cancel_booking, ZT88]
