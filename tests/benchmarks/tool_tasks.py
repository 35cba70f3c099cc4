"""Tasks for tool use, with the calls and answers that count as right. A model wrote and labelled them.

The generic format's wording was chosen on `TUNING`. `HELD_OUT` has other tools, and is only for reporting.
"""

from typing import NamedTuple

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def _schema(kind):
    if isinstance(kind, tuple):
        return {"type": "string", "enum": list(kind)}
    return {"type": "array", "items": _schema(kind[0])} if isinstance(kind, list) else {"type": _TYPES[kind]}


def _tool(name, description, /, **parameters):
    """A parameter whose name ends in an underscore is optional."""
    properties = {key.rstrip("_"): _schema(kind) for key, kind in parameters.items()}
    required = [key for key in parameters if not key.endswith("_")]
    schema = {"properties": properties, "required": required, "type": "object"}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


HOME = [
    _tool("get_weather", "Get the current weather in a city.", city=str),
    _tool("set_timer", "Start a timer.", minutes=int, label_=str),
    _tool("switch_light", "Turn a room's light on or off.", room=str, state=("on", "off")),
]
OFFICE = [
    _tool("find_employee", "Look up an employee's phone number and desk.", name=str),
    _tool("book_room", "Book a meeting room.", room=str, people=int),
]
SHOP = [
    _tool("order_status", "Tell where an order is.", order_id=str),
    _tool("stock_level", "Count the items of a product in stock.", product=str),
]
TRAVEL = [
    _tool("find_train", "Find the next train between two stations.", origin=str, destination=str),
    _tool(
        "convert_currency", "Convert money. Currencies are ISO codes.", amount=float, source=str, target=str
    ),
    _tool("hotel_price", "Get the price of a night at a hotel.", hotel=str, breakfast_=bool),
]
CODE = [
    _tool("read_file", "Read a file's text.", path=str),
    _tool("run_tests", "Run the test suite."),
    _tool("close_ticket", "Close a ticket.", number=int, reason=("fixed", "duplicate", "invalid")),
]
LIBRARY = [
    _tool("find_book", "Find the shelf on which a book stands.", title=str),
    _tool("renew_loan", "Extend a loan.", loan_id=int, weeks=int),
]
KITCHEN = [
    _tool("add_to_list", "Add items to the shopping list.", items=[str]),
    _tool("fridge_temperature", "Read the fridge's thermometer."),
]
TOOLS = [*HOME, *OFFICE, *SHOP, *TRAVEL, *CODE, *LIBRARY, *KITCHEN]


class Task(NamedTuple):
    """With a `result`, a second turn follows the calls. The last reply must hold the `answer`, if any."""

    tools: list
    question: str
    calls: tuple = ()  # each a name and the arguments that must be there
    result: str = ""
    answer: str = ""


def _call(name, /, **arguments):
    return ((name, arguments),)


TUNING = [
    Task(HOME, "What is the weather in Lima?", _call("get_weather", city="Lima"), "Foggy, 17C", "17"),
    Task(
        HOME[:1],
        "Do I need a coat in Riga today?",
        _call("get_weather", city="Riga"),
        '{"temperature": -12, "sky": "snow"}',
        "12",
    ),
    Task(
        HOME,
        "Set a timer for 25 minutes.",
        _call("set_timer", minutes=25),
        "Started. It rings at 14:40.",
        "14:40",
    ),
    Task(
        HOME, "Turn off the kitchen light.", _call("switch_light", room="kitchen", state="off"), "ok", "off"
    ),
    Task(HOME, "Lights on in the garage, please.", _call("switch_light", room="garage", state="on")),
    Task(
        HOME,
        "How is the weather in Cairo and in Quito?",
        _call("get_weather", city="Cairo") + _call("get_weather", city="Quito"),
    ),
    Task(HOME, "What is the capital of France?", answer="Paris"),
    Task(HOME, "How many legs does a spider have?", answer="8|eight"),
    Task(
        OFFICE,
        "What is the phone number of the employee Ada?",
        _call("find_employee", name="Ada"),
        '{"phone": "4471", "desk": "B2"}',
        "4471",
    ),
    Task(OFFICE, "Where does Bo sit?", _call("find_employee", name="Bo"), "Phone 2210, desk F9", "F9"),
    Task(
        OFFICE,
        "Book the room Atlas for 6 people.",
        _call("book_room", room="Atlas", people=6),
        "Error: Atlas is taken until 16:00.",
        "16:00|taken|4",
    ),
    Task(OFFICE, "We are twelve and want the room Birch.", _call("book_room", room="Birch", people=12)),
    Task(OFFICE, "Translate 'good morning' into Spanish.", answer="buenos"),
    Task(
        SHOP,
        "Where is my order A-1093?",
        _call("order_status", order_id="A-1093"),
        '{"status": "shipped", "arrives": "Friday"}',
        "Friday",
    ),
    Task(SHOP, "How many kettles do we have?", _call("stock_level", product="kettle"), "37", "37"),
    Task(
        SHOP[1:],
        "Are there any ladders left?",
        _call("stock_level", product="ladder"),
        "4 in stock",
        "4|four",
    ),
    Task(SHOP[:1], "Check order Z77 for me.", _call("order_status", order_id="Z77"), "Cancelled", "cancel"),
    Task(
        SHOP,
        "Count the hammers and the saws in stock.",
        _call("stock_level", product="hammer") + _call("stock_level", product="saw"),
    ),
    Task(SHOP, "Hello! Say hello back.", answer="hello|hi"),
    Task(SHOP, "What colour do blue and yellow make?", answer="green"),
]
HELD_OUT = [
    Task(
        TRAVEL,
        "When is the next train from Ghent to Bruges?",
        _call("find_train", origin="Ghent", destination="Bruges"),
        "Departs 09:42 from platform 3",
        "9:42",
    ),
    Task(
        TRAVEL,
        "I am in Turin and need a train to Genoa. Which platform?",
        _call("find_train", origin="Turin", destination="Genoa"),
        '{"time": "18:05", "platform": 11}',
        "11",
    ),
    Task(
        TRAVEL,
        "Convert 250 USD to JPY.",
        _call("convert_currency", amount=250, source="USD", target="JPY"),
        "37125",
        "37,?125",
    ),
    Task(
        TRAVEL,
        "How much is 19.5 EUR in GBP?",
        _call("convert_currency", amount=19.5, source="EUR", target="GBP"),
    ),
    Task(
        TRAVEL,
        "What does a night at the hotel Seagull cost?",
        _call("hotel_price", hotel="Seagull"),
        '{"price": 143, "currency": "EUR"}',
        "143",
    ),
    Task(
        TRAVEL,
        "Price of the hotel Alpina, with breakfast?",
        _call("hotel_price", hotel="Alpina", breakfast=True),
    ),
    Task(
        TRAVEL,
        "Get the prices of the hotels Luna and Sol.",
        _call("hotel_price", hotel="Luna") + _call("hotel_price", hotel="Sol"),
    ),
    Task(
        TRAVEL[:1],
        "Find me a train from Leeds to York.",
        _call("find_train", origin="Leeds", destination="York"),
        "No trains today because of a strike.",
        "strike",
    ),
    Task(TRAVEL, "Which ocean lies between Europe and America?", answer="Atlantic"),
    Task(TRAVEL, "What language is spoken in Brazil?", answer="Portuguese"),
    Task(
        CODE,
        "Which port does config.ini set?",
        _call("read_file", path="config.ini"),
        "[server]\nport = 8431\nhost = local",
        "8431",
    ),
    Task(CODE, "Show me src/main.py.", _call("read_file", path="src/main.py")),
    Task(
        CODE, "Run the tests and tell me how many fail.", _call("run_tests"), "58 passed, 3 failed", "3|three"
    ),
    Task(
        CODE,
        "Close ticket 412, it is a duplicate.",
        _call("close_ticket", number=412, reason="duplicate"),
        "done",
        "closed",
    ),
    Task(CODE, "Ticket 9 has been fixed. Close it.", _call("close_ticket", number=9, reason="fixed")),
    Task(CODE, "Read a.txt and b.txt.", _call("read_file", path="a.txt") + _call("read_file", path="b.txt")),
    Task(
        CODE[:1],
        "What is in notes.md?",
        _call("read_file", path="notes.md"),
        "Error: no such file",
        "no such|not exist|not found|n't exist|error|not be found",
    ),
    Task(CODE, "What does HTML stand for?", answer="markup"),
    Task(CODE, "Which keyword defines a function in Python?", answer="def"),
    Task(
        LIBRARY,
        "Where can I find the book Moby Dick?",
        _call("find_book", title="Moby Dick"),
        "Shelf K14",
        "K14",
    ),
    Task(
        LIBRARY[:1],
        "Which shelf has Dracula?",
        _call("find_book", title="Dracula"),
        '{"shelf": "H2", "copies": 1}',
        "H2",
    ),
    Task(
        LIBRARY,
        "Extend loan 5521 by 3 weeks. When is it due then?",
        _call("renew_loan", loan_id=5521, weeks=3),
        '{"due": "14 March"}',
        "14",
    ),
    Task(LIBRARY, "I need two more weeks for loan 88.", _call("renew_loan", loan_id=88, weeks=2)),
    Task(
        LIBRARY,
        "Find the books Emma and Ulysses.",
        _call("find_book", title="Emma") + _call("find_book", title="Ulysses"),
    ),
    Task(LIBRARY, "What is the opposite of 'ancient'?", answer="modern|new|recent"),
    Task(
        KITCHEN,
        "Put milk, eggs and rice on the shopping list.",
        _call("add_to_list", items=["milk", "eggs", "rice"]),
        "The list now has 7 items.",
        "7|seven|added",
    ),
    Task(KITCHEN, "Add soap to my list.", _call("add_to_list", items=["soap"])),
    Task(KITCHEN, "How cold is the fridge?", _call("fridge_temperature"), "3.5 C", r"3\.5"),
    Task(KITCHEN[1:], "Check the fridge's temperature.", _call("fridge_temperature"), '{"celsius": 9}', "9"),
    Task(KITCHEN, "At what temperature in Celsius does water boil?", answer="100"),
]
