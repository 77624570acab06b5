# Model-written and model-labelled. An item is a text, then the value of each field in order.
# A field's type is one of `TYPES` in items.py, and each value is given as Pydantic reads it.

- name: payments
  ask: Extract the payment as JSON.
  form: Use the keys payer and amount.
  fields: {payer: name, amount: money}
  items:
    - ["José Müller paid 2500000.00 for the building.", José Müller, 2500000.00]
    - ["A transfer of 1875300.50 came from Zoë Brontë.", Zoë Brontë, 1875300.50]
    - ["Søren Kjær owes nothing now, having paid 48250.75.", Søren Kjær, 48250.75]
    - ["Received from François Lefèvre: 12000000.00.", François Lefèvre, 12000000.00]
    - ["Ana Núñez sent 310.20 on Monday.", Ana Núñez, 310.20]
    - ["The buyer, Łukasz Wójcik, paid 7400000.00 in full.", Łukasz Wójcik, 7400000.00]
    - ["Peter Hall paid 3150000.25 for the land.", Peter Hall, 3150000.25]
    - ["Björn Åberg settled the bill of 99.90.", Björn Åberg, 99.90]

- name: meetings
  ask: Extract the meeting as JSON.
  form: Use the keys room and start. Write start in ISO 8601, as date and time.
  fields: {room: text, start: datetime}
  items:
    - ["We meet in room Cedar on 2031-03-04 at 15:30.", Cedar, "2031-03-04T15:30"]
    - ["Room Atlas is booked from 2030-11-19 09:00.", Atlas, "2030-11-19T09:00"]
    - ["Start: 2029-07-01T13:45:00. Room: Juniper.", Juniper, "2029-07-01T13:45"]
    - ["The review is in room Orion, 2032-01-28 at 10:15.", Orion, "2032-01-28T10:15"]
    - ["On 2030-05-06 at 18:00, come to room Maple.", Maple, "2030-05-06T18:00"]
    - ["Room Delta, 2031-09-12 08:30:00.", Delta, "2031-09-12T08:30"]
    - ["The call starts at 2030-02-14T16:00:00Z in room Harbour.", Harbour, "2030-02-14T16:00Z"]
    - ["Room Summit, from 2031-06-30T11:00:00+02:00.", Summit, "2031-06-30T11:00+02:00"]

- name: shops
  ask: Extract the opening hours as JSON.
  form: Use the keys opens and closes.
  fields: {opens: time, closes: time}
  items:
    - ["The bakery opens at 06:30 and closes at 14:00.", "06:30", "14:00"]
    - ["Open 10:30 to 19:45.", "10:30", "19:45"]
    - ["The library is open from 09:00 until 17:30.", "09:00", "17:30"]
    - ["Doors open at 18:15; we close at 23:00.", "18:15", "23:00"]
    - ["Hours: 08:00:00 - 16:00:00.", "08:00", "16:00"]
    - ["The pool closes at 21:30, and opens at 07:15.", "07:15", "21:30"]

- name: logs
  ask: Extract the event as JSON.
  form: Use the keys time and host.
  fields: {time: past, host: text}
  items:
    - ["2021-05-01T10:00:00-07:00 restart of host alder", "2021-05-01T10:00-07:00", alder]
    - ["2019-12-24T23:15:00+01:00 disk full on host birch", "2019-12-24T23:15+01:00", birch]
    - ["Host cobalt went down at 2022-08-09T04:30:00+05:30.", "2022-08-09T04:30+05:30", cobalt]
    - ["2023-02-17T12:00:00Z login on host dune", "2023-02-17T12:00Z", dune]
    - ["2020-10-03T17:45:10-04:00 backup of host ember", "2020-10-03T17:45:10-04:00", ember]
    - ["Host fjord was patched at 2018-06-21T08:05:00+09:00.", "2018-06-21T08:05+09:00", fjord]

- name: timings
  ask: Extract the job as JSON.
  form: Use the keys job and duration. Copy the duration as it is written.
  fields: {job: text, duration: duration}
  items:
    - ["Job ping took PT1.5S.", ping, PT1.5S]
    - ["Job export ran for PT1H30S.", export, PT1H30S]
    - ["Job sync has the duration -PT5M, since the clock was set back.", sync, -PT5M]
    - ["Job backup took PT2H15M.", backup, PT2H15M]
    - ["Job lookup finished in PT0.25S.", lookup, PT0.25S]
    - ["Job archive lasted P1DT45S.", archive, P1DT45S]
    - ["Job index took 01:20:00.", index, PT1H20M]
    - ["Job render needed PT12M7.5S.", render, PT12M7.5S]

- name: contacts
  ask: Extract the contact as JSON.
  form: Use the keys email and url.
  fields: {email: email, url: url}
  items:
    - ["Write to josé@example.com, or see https://example.com/München.", josé@example.com, "https://example.com/München"]
    - ["Mail: ops@example.org. Orders: https://example.org/orders?ids[]=1", ops@example.org, "https://example.org/orders?ids[]=1"]
    - ["See https://example.net/wiki/Málaga and ask inés@example.net.", inés@example.net, "https://example.net/wiki/Málaga"]
    - ["Ask ada@example.com about https://example.com/docs/start", ada@example.com, "https://example.com/docs/start"]
    - ["The menu is at https://example.org/café and the owner is rené@example.org.", rené@example.org, "https://example.org/café"]
    - ["From jürgen@example.net: https://example.net/find?tags[]=red&tags[]=new", jürgen@example.net, "https://example.net/find?tags[]=red&tags[]=new"]

- name: tokens
  ask: Extract the token as JSON.
  form: Use the keys symbol and supply.
  fields: {symbol: text, supply: integer}
  items:
    - ["The token KELP has a supply of 340282366920938463463374607431768211455123.", KELP, 340282366920938463463374607431768211455123]
    - ["Supply of FERN: 1461501637330902918203684832716283019655932542975.", FERN, 1461501637330902918203684832716283019655932542975]
    - ["MOSS has a supply of 21000000.", MOSS, 21000000]
    - ["The supply of REED is 87112285931760246646623899502532662132736.", REED, 87112285931760246646623899502532662132736]
