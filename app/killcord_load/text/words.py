"""The generator's vocabulary. Every noun and verb inflects by the regular rules."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


PEOPLE = _words("""
    baker sailor teacher farmer doctor student pilot painter nurse engineer neighbor driver merchant judge
    soldier poet clerk captain gardener tailor carpenter librarian mayor lawyer singer traveler miner cook
    shepherd banker editor dancer guard hunter inspector mechanic officer passenger plumber professor
    reporter scientist stranger surgeon tourist visitor waiter weaver writer architect actor apprentice
    astronomer butcher chemist cousin customer dentist detective director explorer guide historian inventor
    jeweler keeper landlord manager messenger musician owner partner photographer potter priest printer
    ranger scholar sculptor secretary senator servant sister smith surveyor translator uncle
    volunteer widow witness worker aunt brother coach courier designer diver governor grocer nephew
""")

THINGS = _words("""
    letter basket engine ladder map window lantern wagon blanket bottle camera candle carpet chair clock coat
    compass curtain desk diary door drum envelope fence flag gate glove hammer helmet jacket kettle key lamp
    ledger machine mirror needle notebook oven package painting pencil piano pillow pipe plate pump radio
    recipe report ribbon rope saddle sail schedule shovel signal sketch spoon statue stove suitcase table
    telescope tent ticket tool towel tractor truck trumpet umbrella vase violin wallet wheel whistle anchor
    apron barrel battery bell bench bicycle boat book boot bowl box bracelet brick brush bucket button cabinet
    cable cake calendar canoe cart chain chart chest coin contract crate cup cushion document drawer drill
    filter flute folder frame furnace generator guitar handle harness hat hook instrument jar journal
    lock magnet manual medal model motor nail net newspaper oar parcel pattern permit photograph plank plow
    portrait poster puzzle raft receipt ring rug sack sample scale screen shirt sign sofa spring stamp stool
    switch tablet tank thermometer tile tray trunk valve vest wire wrench message invoice poem
""")

PLACES = _words("""
    harbor market kitchen station valley village garden library bridge forest factory hospital island meadow
    museum office orchard palace river school square street theater tower tunnel warehouse workshop airport
    attic bakery barn beach cabin camp canal castle cave cellar chapel church cliff coast college corridor
    cottage courtyard dam desert dock farm ferry field fountain gallery garage hall highway hill hotel inn
    laboratory lake lane lighthouse mill mine mountain park pier pond porch prison quarry railway ranch
    restaurant ridge road shed shop shore stable stadium studio temple terrace trail vineyard yard
""")

IDEAS = _words("""
    plan promise mistake decision argument rumor habit method reason result rule story theory warning answer
    agreement bargain belief change choice claim complaint custom danger debt delay demand detail discovery
    doubt dream effort error estimate excuse experiment failure fear idea invitation journey lesson loss
    memory offer opinion order outcome policy price problem project proposal purpose question request risk
    routine secret shortage solution strategy suggestion surprise task tradition trial victory wish
""")

ADJECTIVES = _words("""
    old new small large heavy narrow wide broken wooden golden bright dark dusty clean empty crowded ancient
    modern plain cheap expensive rusty smooth rough tall tiny huge round flat green blue red yellow gray white
    black brown silver warm cold damp dry faded polished crooked sturdy fragile hidden distant nearby famous
    forgotten ordinary peculiar elegant shabby spare borrowed missing battered splendid modest enormous
    delicate familiar foreign local northern southern eastern western private public second third original
    remaining simple solid strange ugly valuable worn muddy frozen painted abandoned handsome odd
""")

TRAITS = _words("""
    young tired patient clever anxious cheerful careful proud gentle stubborn curious polite nervous brave
    quiet generous serious lonely eager wealthy humble restless thoughtful angry calm clumsy confident elderly
    friendly grateful hungry impatient jealous kind lazy loyal lucky puzzled reckless retired shy sleepy
    stern suspicious talented timid weary wise worried bold busy cautious doubtful skilled sensible
""")

JUDGMENTS = _words("""
    sudden foolish reasonable difficult obvious awkward practical unusual important serious final early
    recent daring vague costly fair harmless hasty minor popular remarkable sensible surprising unfair urgent
    ambitious curious dangerous familiar hopeless necessary pleasant rare subtle terrible welcome
""")

HANDLING = _words("""
    carry open close repair paint lift clean borrow deliver examine move push pull measure polish pack
    order return collect cover damage design discover display fetch fill finish fix fold guard haul inspect
    install load locate lower mark mend need notice offer place prepare present produce protect purchase raise
    reach receive recover remove replace rescue restore save search secure select share sketch store study
    supply test touch trade turn unload unlock use want wash watch weigh adjust admire arrange assemble
    check claim copy count decorate destroy donate gather handle ignore label rent seize sort stack
""")

WEIGHING = _words("""
    accept announce approve avoid challenge confirm consider criticize debate defend deny describe discuss
    dismiss doubt explain explore follow imagine mention oppose outline overlook postpone praise predict
    question recall record reject remember repeat report resist reveal review revise share support welcome
""")

MEETING = _words("""
    thank follow greet help warn visit trust blame call hire invite join question rescue surprise advise
    answer approach assist comfort convince encourage escort interrupt introduce persuade praise recognize
""")

MOVING = _words("""
    walk wait arrive rest wander hurry pause work linger return camp dance gather march listen shout smile
    stay stumble talk whisper argue climb hesitate laugh live play remain settle appear vanish complain
""")

SAYING = _words("""
    said thought knew believed heard noticed insisted suspected realized claimed wrote learned argued feared
    hoped admitted assumed decided explained guessed remembered replied reported suggested understood
""")

ADVERBS = _words("""
    slowly quickly quietly carefully finally suddenly gladly rarely often gently eagerly calmly secretly
    proudly patiently nervously briefly certainly eventually happily hastily openly politely promptly
    reluctantly repeatedly silently simply soon still already never always once nearly firmly probably
""")

NAMES = _words("""
    Anna Ben Clara David Elena Frank Grace Henry Irene Jack Karen Leo Maria Nathan Olivia Peter Rosa Samuel
    Teresa Victor Wendy Adam Bella Carlos Diana Edward Fiona George Hannah Ivan Julia Kevin Laura Martin Nina
    Oscar Paula Robert Sofia Thomas Alice Bruno Chen Daniel Emma Felix Helen Isaac Jane Lucas Maya Noah Omar
    Priya Ruth Simon Tara Walter Yusuf Zoe Amir Esther Hugo Kenji Lena Marco Nadia Philip Sarah
""")

TOWNS = _words("""
    Boston Lisbon Dublin Cairo Vienna Oslo Madrid Denver Naples Geneva Athens Bristol Calgary Delhi Glasgow
    Hamburg Kyoto Lima Milan Nairobi Ottawa Perth Prague Seattle Sydney Toledo Venice Warsaw York Zurich
""")

TIMES = _words("""
    morning evening night winter summer spring autumn week month year afternoon season weekend holiday
    Monday Tuesday Wednesday Thursday Friday Saturday Sunday January March April June August October December
""")

EVENTS = _words("""
    storm meeting harvest wedding flood election festival war concert strike lecture fire parade auction
    dinner voyage ceremony drought funeral interview match rehearsal inspection celebration accident
""")

NUMBERS = _words("two three four five six seven eight nine ten eleven twelve fifteen twenty thirty forty")

NEAR = _words("in near behind beside outside inside at by beyond across around past below above opposite")

LINKS = _words("because although while when after before until since though once unless if as whenever")

OPENERS = _words("""
    meanwhile however later afterwards instead still nevertheless naturally fortunately sadly besides
    eventually yesterday today otherwise apparently clearly somehow indeed finally oddly
""")
