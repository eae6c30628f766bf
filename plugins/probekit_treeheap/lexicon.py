"""The words and sentence templates of the generated corpus. All are model-written.

An entry is `english=chinese`, and `/` parts its forms. In a template, `{person2}` is a second,
different person, and `{verb.1}` is the verb's second form.
"""

_ENTRIES = {
    "person": "teacher=老师 doctor=医生 student=学生 farmer=农民 driver=司机 painter=画家 nurse=护士 "
    "engineer=工程师 writer=作家 child=孩子 singer=歌手 lawyer=律师",
    "trait": "young=年轻的 clever=聪明的 tired=疲惫的 happy=快乐的 quiet=安静的 busy=忙碌的",
    # singular/plural = noun/measure word
    "thing": (
        "book/books=书/本 notebook/notebooks=笔记本/个 map/maps=地图/张 ticket/tickets=票/张 "
        "car/cars=汽车/辆 bicycle/bicycles=自行车/辆 key/keys=钥匙/把 chair/chairs=椅子/把 "
        "computer/computers=电脑/台 camera/cameras=相机/台"
    ),
    "look": "red=红色的 blue=蓝色的 green=绿色的 white=白色的 new=新的 cheap=便宜的",
    # past/base
    "verb": "bought/buy=买 sold/sell=卖 found/find=找到 lost/lose=弄丢 borrowed/borrow=借 "
    "took/take=拿走 checked/check=检查 chose/choose=挑选",
    "meet": "met/meet=遇见 helped/help=帮助 thanked/thank=感谢 visited/visit=拜访 praised/praise=表扬",
    "event": "left=离开 arrived=到达 returned=回来 called=打电话",
    "order": "before=之前 after=之后",
    "place": "park=公园 library=图书馆 station=车站 market=市场 school=学校 hospital=医院",
    "name": "Anna=安娜 Peter=彼得 Mary=玛丽 David=大卫 Xiaoming=小明 Lili=丽丽",
    "city": "Beijing=北京 Shanghai=上海 London=伦敦 Paris=巴黎 Tokyo=东京 Berlin=柏林",
    "day": "Monday=星期一 Tuesday=星期二 Wednesday=星期三 Thursday=星期四 Friday=星期五",
    "number": " ".join(f"{number}={number}" for number in range(2, 21)),
    "think": "believes=相信 says=说 knows=知道 thinks=认为 admits=承认",
    "idea": "freedom=自由 trust=信任 patience=耐心 knowledge=知识 wealth=财富 courage=勇气 "
    "peace=和平 health=健康",
}
WORDS = {kind: [entry.split("=") for entry in text.split()] for kind, text in _ENTRIES.items()}

TEMPLATES = {
    "simple": [
        ("The {person} {verb} the {look} {thing}.", "{person} {verb} 了 {look} {thing} 。"),
        (
            "The {trait} {person} {verb} the {thing} at the {place}.",
            "{trait} {person} 在 {place} {verb} 了 {thing} 。",
        ),
    ],
    "long-distance": [
        (
            "The {person} who {meet} the {trait} {person2} at the {place} {verb} the {thing}.",
            "在 {place} {meet} 过 {trait} {person2} 的 {person} {verb} 了 {thing} 。",
        ),
        (
            "The {look} {thing} that the {person} {verb} at the {place} belongs to the {person2}.",
            "{person} 在 {place} {verb} 的 {look} {thing} 属于 {person2} 。",
        ),
    ],
    "negation and order": [
        (
            "The {person} did not {verb.1} the {thing} {order} the {person2} {event}.",
            "{person2} {event} {order} ， {person} 没有 {verb} {thing} 。",
        ),
        (
            "The {person} {verb} the {thing} {order} the {person2} {event}.",
            "{person2} {event} {order} ， {person} {verb} 了 {thing} 。",
        ),
        (
            "The {person} {meet} the {person2}, but did not {meet2.1} {name}.",
            "{person} {meet} 了 {person2} ， 但是 没有 {meet2} {name} 。",
        ),
    ],
    "numbers and entities": [
        (
            "{name} {verb} {number} {thing.1} in {city} on {day}.",
            "{name} {day} 在 {city} {verb} 了 {number} {thing.1} {thing} 。",
        ),
        (
            "{name} sent {number} {thing.1} from {city} to {city2}.",
            "{name} 把 {number} {thing.1} {thing} 从 {city} 送到 了 {city2} 。",
        ),
    ],
    "abstract and nested": [
        (
            "The {person} {think} that {idea} matters more than {idea2}.",
            "{person} {think} {idea} 比 {idea2} 更 重要 。",
        ),
        (
            "The {person} {think} that the {person2} {think2} that without {idea} there is no {idea2}.",
            "{person} {think} {person2} {think2} 没有 {idea} 就 没有 {idea2} 。",
        ),
    ],
}
