# Model-written and model-labelled. Each label has its texts. In two of the tasks, labels share
# their start.

- name: sentiment
  ask: What is the sentiment of this review?
  items:
    positive:
      - The soup was wonderful and the staff were kind.
      - I love this keyboard and use it every day.
      - A beautiful film that I would gladly see again.
      - Arrived early and works perfectly.
      - I expected little, and was delighted.
      - Not a single complaint after two years.
      - The best hotel bed I have ever slept in.
      - Worth every penny.
    negative:
      - The zip broke on the first day.
      - Cold food, rude waiter, never again.
      - A dull book that I could not finish.
      - The app crashes whenever I open it.
      - It looks nice, but it leaks everywhere.
      - I had high hopes and they were dashed.
      - The room smelled of smoke and the heater was dead.
      - A waste of money.
    neutral:
      - The parcel came on Tuesday.
      - It is a grey chair with four legs.
      - The film lasts two hours.
      - It was okay, neither good nor bad.
      - The shop opens at nine.
      - An average phone at an average price.
      - I bought the medium size.
      - The box holds a cable and a manual.

- name: news
  ask: What is the topic of this headline?
  items:
    sports:
      - Late goal sends Rovers into the cup final
      - Teenager wins her first tennis title
      - Marathon record falls by nine seconds
      - Coach quits after a sixth straight defeat
      - Rain ends the second day of the cricket match
      - Swimmer takes gold in the relay
    business:
      - Shares slide as the bank cuts its forecast
      - Two airlines agree on a merger
      - Retailer reports record quarterly profit
      - Carmaker to close a plant and cut 900 jobs
      - Start-up raises 40 million from investors
      - Coffee chain names a new chief executive
    science:
      - Telescope finds water on a distant planet
      - New species of frog found in the Andes
      - Physicists measure the mass of the neutrino
      - Fossil shows that early birds had teeth
      - Study maps the genome of the octopus
      - Chemists build a molecule that stores light
    politics:
      - Parliament passes the voting bill
      - Prime minister calls an early election
      - Opposition leader demands an inquiry
      - Senators clash over the new ambassador
      - Coalition talks collapse after three weeks
      - Mayor announces a run for governor

- name: support
  ask: What does this customer want?
  items:
    order status:
      - Where is my parcel?
      - Has my order been shipped yet?
      - When will the shoes I bought arrive?
      - Can you give me a tracking number?
      - I ordered a week ago and nothing has come.
      - Is my delivery still due today?
    order cancellation:
      - Please cancel my order.
      - I changed my mind, do not send the lamp.
      - I ordered twice by mistake; stop the second one.
      - Cancel the purchase I made this morning.
      - I no longer want the desk, so withdraw the order.
      - Can I call off my order before it ships?
    account password:
      - I forgot my password.
      - How do I reset my password?
      - The site says that my password is wrong.
      - I cannot log in and need a reset link.
      - I want a stronger password for my login.
      - My passphrase expired and I am locked out.
    account deletion:
      - Delete my account, please.
      - I want my profile removed for good.
      - How do I close my account?
      - Erase all the data that you hold on me.
      - I am leaving and want my membership wiped.
      - Remove my user from your system permanently.

- name: kitchens
  ask: What kind of food is this?
  items:
    fruit:
      - A ripe banana
      - A bowl of fresh cherries
      - One crisp green apple
      - Slices of watermelon
      - A bunch of grapes
      - A whole pineapple
    fruit juice:
      - A glass of freshly squeezed orange
      - A carton of apple drink, pressed from whole apples
      - Chilled grapefruit juice
      - A bottle of mango nectar
      - Pomegranate juice with ice
      - A cup of pressed pear to sip
    cheese:
      - A wedge of aged cheddar
      - Creamy brie
      - Grated parmesan
      - A ball of mozzarella
      - Crumbled feta
      - A slice of gouda
    cheesecake:
      - A baked dessert of cream cheese on a biscuit base
      - A slice of New York cheesecake
      - Burnt Basque cheesecake
      - A chilled cake of sweet ricotta on a crumb crust
      - Lemon cheesecake with cream
      - A sweet mascarpone cake on crushed crackers
