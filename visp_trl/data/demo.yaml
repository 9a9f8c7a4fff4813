# The demo set. It is synthetic: a language model wrote every comment, and code draws every picture.
# A scene has a title, an icon, a colour, and lines whose {a|b} is a random choice and {1..9} a random number.
# A post is [target, sarcastic comment, plain comment]; both comments go with the same picture.
- title: Weekend forecast
  icon: rain
  colour: "#3d6a99"
  lines: ["Fri  {Rain|Showers|Drizzle}  {4..11} C", "Sat  {Storms|Heavy rain|Hail}  {3..9} C", "Sun  {Rain|Gales|Sleet}  {2..8} C"]
  posts:
    - [the weather, "What a gorgeous weekend for a picnic.", "It is going to rain all weekend, so the picnic is off."]
    - [the rain, "Oh good, more rain. I had almost dried out.", "More rain is coming, and the garden is already soaked."]
    - [the forecast, "So glad I bought sunscreen for this.", "I checked the forecast and packed a raincoat."]
    - [my holiday, "Perfect timing, this is exactly why I booked time off.", "My time off falls on three wet days."]
    - [the summer, "Loving this tropical summer we are having.", "This summer has been cold and wet so far."]
    - [the storm, "Nothing says relaxing weekend like a storm warning.", "There is a storm warning for the weekend."]
    - [the barbecue, "Great day for a barbecue, if you like your burgers boiled.", "We moved the barbecue to next week."]
    - [the weather, "Wow, three kinds of wet. We are truly spoiled.", "All three days look wet and cold."]
    - [the camping trip, "Can't wait to enjoy all this from inside a tent.", "I am worried about camping in this weather."]
    - [my laundry, "Thanks for the free extra rinse, sky.", "I brought the laundry in before the rain."]
    - [the cold, "Ah yes, beach weather at last.", "It is too cold for the beach this weekend."]
    - [the wedding, "An outdoor wedding was such a brilliant idea.", "The wedding will be held indoors because of the rain."]
    - [the rain, "I just love it when my shoes fill up with water.", "I love the sound of rain when I am at home."]
    - [the forecast, "Rain again? What a shocking twist.", "The forecast says rain again on Sunday."]
    - [the sun, "Huge thanks to the sun for showing up this year.", "We have not seen much sun this month."]
    - [washing the car, "So pleased I spent all morning washing the car.", "I will wash the car when the weather clears."]
- title: Departures
  icon: board
  colour: "#2b2b33"
  lines: ["{Oslo|Lisbon|Denver|Dublin}  Delayed {2..7} h", "{Rome|Boston|Madrid|Lima}  Cancelled", "{Paris|Tokyo|Cairo|Perth}  Delayed {40..95} min"]
  posts:
    - [the airline, "Thanks for another wonderfully punctual flight.", "The airline has delayed my flight again."]
    - [the delay, "Oh great, I always wanted to live at the airport.", "We will be at the airport for several more hours."]
    - [my flight, "So glad I got up at four for this.", "I got up early, but my flight is late."]
    - [the cancellation, "Cancelled. What a lovely start to the holiday.", "Our flight was cancelled and we need to rebook."]
    - [the airport, "Nothing beats a night on a luxury airport floor.", "Some people are sleeping on the airport floor."]
    - [my connection, "Who needs to make a connection anyway?", "I am going to miss my connection."]
    - [the airline, "World class service, as always.", "The staff are doing their best with the delays."]
    - [the delay, "Only a few hours late. Truly a personal best.", "The flight is a few hours late."]
    - [the departure board, "What a beautiful shade of red on that board.", "Most flights on the board are delayed."]
    - [priority boarding, "Really getting my money's worth from priority boarding.", "I paid for priority boarding on this trip."]
    - [air travel, "Ah, the glamour of air travel.", "Air travel is tiring when there are delays."]
    - [the meal voucher, "Wow, a voucher worth half a sandwich. So generous.", "Thanks to the gate agent who found us meal vouchers."]
    - [the wait, "I just love paying to sit in a plastic chair.", "I found a chair and I am reading while I wait."]
    - [the schedule, "The schedule is my favourite work of fiction.", "The schedule has changed twice today."]
    - [my flight, "Take your time, it is only my sister's wedding.", "I hope to land in time for my sister's wedding."]
    - [running to the gate, "Totally worth sprinting through the terminal.", "I ran to the gate before I saw the delay."]
- title: Receipt
  icon: receipt
  colour: "#8a6d3b"
  lines: ["{Toast|Salad|Muffin|Soup}  {14..23}.00", "{Coffee|Water|Tea|Juice}  {7..11}.50", "Service fee  {6..15}.00"]
  posts:
    - [the prices, "What a bargain, I only had to sell one kidney.", "The prices here are much too high."]
    - [the service fee, "Love paying a service fee to carry my own tray.", "They added a service fee to the bill."]
    - [the cafe, "Such an affordable little neighbourhood cafe.", "This cafe is nice but expensive."]
    - [the bill, "Oh good, I was wondering what to do with my savings.", "The bill was higher than I expected."]
    - [my lunch, "Best three bites I ever took out a loan for.", "Lunch was small and cost a lot."]
    - [the drink, "At this price it must be made of gold.", "The drink cost more than it does elsewhere."]
    - [my budget, "The budget is going brilliantly, thanks for asking.", "I went over my budget this week."]
    - [the prices, "Wow, so cheap. I'll take ten.", "I will not order this again at that price."]
    - [the fees, "A fee for the fee would really complete the experience.", "I asked the waiter to explain the fees."]
    - [inflation, "So glad to hear that inflation is under control.", "Food has become more expensive this year."]
    - [eating out, "Nothing says treat yourself like mild bankruptcy.", "I am going to eat out less often."]
    - [the restaurant, "Thanks for the generous portion of absolutely nothing.", "Thanks to the cook, the food was really good."]
    - [the bill, "Who needs rent money when you can have a snack?", "We split the bill between us."]
    - [the happy hour, "If this is happy hour, I can't wait for the sad one.", "We arrived after happy hour had ended."]
    - [the service fee, "Yes, that eye roll was definitely worth the extra charge.", "The service was slow, so the fee seems unfair."]
    - [my wallet, "My wallet is having the time of its life.", "I had just enough cash in my wallet."]
- title: Speed test
  icon: gauge
  colour: "#5b3f8c"
  lines: ["Download  0.{1..9} Mbps", "Upload  0.0{1..9} Mbps", "Ping  {400..990} ms"]
  posts:
    - [my internet, "Blazing fast internet, hold on to your hats.", "My internet is very slow today."]
    - [the provider, "Thanks for the lightning speeds, truly life changing.", "I have reported the slow speed to the provider."]
    - [the premium plan, "So glad I upgraded to the premium plan.", "The premium plan is no faster than the old one."]
    - [the download, "Great, my film will be ready by next spring.", "The download is going to take all night."]
    - [the wifi, "Wow, slow down wifi, you'll hurt yourself.", "The wifi is weak in this room."]
    - [the video call, "I just love attending meetings as a frozen potato.", "My video call kept freezing."]
    - [the connection, "Nothing like the thrill of watching a page load.", "Pages take a long time to load."]
    - [fibre, "Ah, the awesome power of fibre.", "We are waiting for fibre to reach our street."]
    - [the ping, "Perfect ping for gaming, if the game is chess by post.", "The ping is too high for online games."]
    - [the provider, "Worth every penny, as usual.", "I am thinking of changing provider."]
    - [the router, "Oh sure, restarting the router will definitely fix it this time.", "I restarted the router and tested again."]
    - [the hotel wifi, "What a luxury, the hotel wifi almost opened an email.", "The hotel wifi is free but slow."]
    - [my internet, "Who needs broadband when pigeons exist?", "I am using my phone until the internet is fixed."]
    - [the upload, "My photo should arrive just in time for my retirement.", "The photo has not finished uploading."]
    - [working from home, "Working from home is going amazingly well.", "I love working from home when the connection is good."]
    - [the speed, "Truly living in the future over here.", "The speed drops every evening."]
- title: Traffic report
  icon: road
  colour: "#a33b32"
  lines: ["{Ring road|Bridge|Tunnel|Highway}  {closed|blocked|jammed}", "Queue  {6..19} km", "Delay  {45..140} min"]
  posts:
    - [the traffic, "I just love spending my morning in a giant car park.", "Traffic is very heavy this morning."]
    - [my commute, "Another quick and relaxing commute.", "My commute took two hours today."]
    - [the roadworks, "Rush hour roadworks, what a stroke of genius.", "There are roadworks during rush hour."]
    - [the shortcut, "So glad I took the shortcut.", "The shortcut was blocked as well."]
    - [the queue, "Oh good, more time to admire this lorry.", "I am stuck in a queue behind a lorry."]
    - [the fast lane, "Life in the fast lane is such a thrill.", "None of the lanes are moving."]
    - [the city planners, "Thanks for closing every road at once, brilliant planning.", "Several roads are closed at the same time."]
    - [the traffic, "Wow, I moved a whole metre. Somebody stop me.", "We have hardly moved for ten minutes."]
    - [leaving early, "Leaving early really paid off.", "I left early and I will still be late."]
    - [the navigation app, "Fastest route, it said. Flawless advice as always.", "The app suggested this route."]
    - [the road trip, "Nothing says freedom like the open road.", "Our road trip has started slowly."]
    - [Monday, "What a perfect way to start the week.", "Monday traffic is usually the worst."]
    - [the delay, "Who wanted to be home for dinner anyway?", "The delay means I will miss dinner."]
    - [the horn, "Yes, keep honking, that will definitely clear the road.", "The driver behind me keeps honking."]
    - [my sports car, "Really enjoying all this horsepower.", "I am glad that I filled up the car yesterday."]
    - [the toll, "Such a privilege to pay a toll for this.", "The toll road is just as busy."]
- title: Battery
  icon: battery
  colour: "#2f7d4f"
  lines: ["{1..4}% remaining", "Unplugged {20..55} min ago", "{Shutting down|Connect charger|Low power mode}"]
  posts:
    - [my phone, "Wow, almost an hour of battery. What a champion.", "My phone battery lasted less than an hour."]
    - [the battery, "All day battery life, just as promised.", "The battery does not last as long as advertised."]
    - [the update, "Thanks for the update, I hated having a working phone.", "The battery has drained faster since the update."]
    - [my new laptop, "So glad I paid extra for the big battery.", "I am returning my new laptop."]
    - [the charger, "Perfect day to leave the charger at home.", "I left my charger at home."]
    - [my phone, "I just love owning a very expensive landline.", "I have to keep my phone plugged in."]
    - [low power mode, "Low power mode is really working miracles.", "I turned on low power mode."]
    - [the timing, "Great, I didn't need that train ticket anyway.", "My train ticket is on my phone, which is nearly dead."]
    - [the battery, "Oh no, I checked the time. How reckless of me.", "The battery drops even when I am not using it."]
    - [modern technology, "Ah, the wonders of modern technology.", "My old phone had a better battery."]
    - [the warning, "What a helpful warning, three seconds before dying.", "The warning came just before it shut down."]
    - [the manufacturer, "Truly outstanding engineering, well done everyone.", "The manufacturer offered to replace the battery."]
    - [being lost, "Nothing like a dead phone to make getting lost fun.", "I wrote down the address in case the phone dies."]
    - [fast charging, "Charges in three hours, empties in one. Such efficiency.", "It takes three hours to charge."]
    - [the power bank, "Who needs a power bank with stamina like this?", "Thanks for lending me your power bank."]
    - [my tablet, "My tablet works so hard, it clearly deserves another nap.", "My tablet needs charging again."]
- title: Today's calendar
  icon: calendar
  colour: "#b5651d"
  lines: ["{7..9}:00  {Status meeting|Kick-off|Stand-up}", "12:00  {Lunch meeting|Budget review|Sync}", "{17..19}:30  {Meeting review|Planning|Wrap-up}"]
  posts:
    - [the meetings, "Oh good, a meeting to plan the next meeting.", "I have meetings for most of the day."]
    - [my schedule, "So much free time today, whatever will I do?", "My schedule is full today."]
    - [the lunch meeting, "Who needs lunch when you can have slides?", "There is a meeting over lunch."]
    - [my job, "Living the dream, one meeting at a time.", "I love my job, though today is busy."]
    - [my manager, "Thanks for the evening invite, I hate seeing my family.", "My manager added a meeting this evening."]
    - [productivity, "What an incredibly productive day this will be.", "I will not get much work done today."]
    - [the early meeting, "I just love discussing budgets at sunrise.", "The first meeting starts very early."]
    - [the meetings, "This definitely could not have been an email.", "Some of these meetings could be emails."]
    - [Friday, "Nothing says Friday like a late review.", "We have a review late on Friday."]
    - [the quick sync, "Can't wait for another quick two hour sync.", "The sync usually runs over time."]
    - [work life balance, "Wow, look at that beautiful work life balance.", "I am trying to finish work earlier."]
    - [the deadline, "Great, more meetings about why the work is late.", "The deadline is close and I need time to work."]
    - [my day off, "Such a restful day off.", "I moved my day off to next week."]
    - [the agenda, "No agenda again, how delightfully mysterious.", "I asked for an agenda before the call."]
    - [the status meeting, "Truly the highlight of my entire week.", "The status meeting was useful this week."]
    - [the office, "So glad I came to the office to sit on video calls.", "I am in the office for calls today."]
- title: Parcel tracking
  icon: parcel
  colour: "#7a5230"
  lines: ["{Express|Next day|Priority} delivery", "Ordered {12..40} days ago", "{Location unknown|Returned to depot|Delivery missed}"]
  posts:
    - [express delivery, "So glad I paid for express delivery.", "I paid for express delivery and it has not arrived."]
    - [the courier, "Thanks for knocking so quietly that nobody could hear.", "The courier did not ring the bell."]
    - [my parcel, "Lovely to see my parcel travelling more than I do.", "My parcel has gone to the wrong city."]
    - [next day delivery, "Next day delivery. They never said which day, genius.", "Next day delivery has taken weeks."]
    - [the tracking, "Wow, what wonderfully precise tracking.", "The tracking page has not changed for days."]
    - [the birthday gift, "Great, it will be just in time for next year's birthday.", "The gift will miss her birthday."]
    - [the delivery, "I just love waiting at home all day for nothing.", "I stayed at home all day for the delivery."]
    - [the depot, "Oh good, I get to deliver it to myself.", "I have to collect it from the depot."]
    - [the courier, "Outstanding work, as reliable as ever.", "This courier is usually reliable."]
    - [online shopping, "Ah, the convenience of online shopping.", "I should have bought it in a shop."]
    - [my order, "No rush, I only needed it last month.", "I needed this order last month."]
    - [the fresh flowers, "Those fresh flowers must look amazing by now.", "The flowers will have wilted by now."]
    - [the shipping fee, "Best shipping fee I ever spent.", "I asked for a refund of the shipping fee."]
    - [the missed delivery, "Sorry you missed me, standing right behind the door.", "They marked the delivery as missed while I was in."]
    - [my parcel, "Who doesn't enjoy a good missing parcel mystery?", "Thanks to my neighbour for looking out for the parcel."]
    - [the speed, "Nothing short of supersonic, this service.", "The service is slower than it used to be."]
- title: System update
  icon: progress
  colour: "#1f6fb2"
  lines: ["Installing {1..3} of {40..99}", "About {3..9} hours left", "{Do not turn off|Restart required|Please wait}"]
  posts:
    - [the update, "Perfect time for an update, I only have a deadline.", "The update started just before my deadline."]
    - [my computer, "Thanks for restarting without asking, so thoughtful.", "My computer restarted by itself."]
    - [the progress bar, "Wow, this progress bar is edge of the seat stuff.", "The progress bar has not moved."]
    - [the wait, "Oh good, only a few more hours.", "It will take a few more hours."]
    - [my presentation, "The audience is really loving my presentation.", "I had to postpone my presentation."]
    - [the update, "I just love a quick little update.", "This update is larger than usual."]
    - [unsaved work, "Great, I never liked that unsaved chapter anyway.", "I lost some unsaved work."]
    - [the software, "Can't wait to see which features they broke for me.", "I hope the new version fixes the bugs."]
    - [my morning, "What a productive morning I am having.", "I spent the morning waiting for the computer."]
    - [remind me later, "So glad that remind me later means right now.", "I had asked it to remind me later."]
    - [the restart, "Nothing builds character like a fifth restart.", "It has restarted five times."]
    - [the estimate, "That time estimate is definitely trustworthy.", "The time estimate keeps changing."]
    - [my laptop, "Who needs a laptop during working hours?", "I borrowed a laptop for the afternoon."]
    - [automatic updates, "Ah, automatic updates, making life easier again.", "I am glad that security updates install automatically."]
    - [game night, "Such an exciting game night, best loading screen ever.", "We played cards while the console updated."]
    - [the developers, "Truly a seamless experience, bravo.", "The developers warned that it would be slow."]
- title: Customer support
  icon: phone
  colour: "#20807d"
  lines: ["On hold  {48..130} min", "You are caller {31..97}", "{Your call matters|Please stay on the line|All agents busy}"]
  posts:
    - [customer service, "I can really feel how much my call matters.", "Customer service has not answered yet."]
    - [the hold music, "I just love this song, especially the fortieth time.", "The hold music is the same song on repeat."]
    - [the wait, "Wow, only an hour so far. Speedy.", "I have been waiting for over an hour."]
    - [my bank, "Thanks for the quality time together, dear bank.", "I am on hold with my bank."]
    - [the queue, "Oh good, I'm nearly in the top thirty.", "There are many callers ahead of me."]
    - [the helpline, "What a wonderfully helpful helpline.", "The helpline is busy today."]
    - [my lunch break, "Exactly how I dreamed of spending my lunch break.", "I used my lunch break to call them."]
    - [the call volume, "Unusually high call volume, every day for ten years. What bad luck.", "They say that call volume is high."]
    - [being transferred, "Great, I get to tell the whole story a fifth time.", "I was transferred to another department."]
    - [the website, "Try the website? Brilliant, why didn't I think of that?", "The website told me to phone them."]
    - [premium support, "So glad I pay for premium support.", "Premium support is included in my plan."]
    - [the phone menu, "Nothing beats a warm chat with a phone menu.", "The phone menu has nine options."]
    - [customer service, "Award winning service, clearly.", "Thanks to the agent who finally solved my problem."]
    - [the callback, "They'll definitely call back, just like last time.", "They promised to call me back tomorrow."]
    - [my refund, "Who needs a refund when you have pan pipes?", "I am calling about my refund."]
    - [cancelling, "Cancel any time, they said. So easy.", "It is hard to cancel this subscription."]
