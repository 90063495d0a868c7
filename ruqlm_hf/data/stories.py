"""Synthetic Arabic children's stories, from a small seeded grammar: a corpus for trying things out.

In a sentence, `$word` is a slot and `(a|b)` a free choice. Agreement is written masculine first: `{m|f}` follows the
hero, `[m|f]` the friend, and `<m|f>` the thing that the story is about.
"""

import random
import re
from string import Template

# Each pair is (masculine, feminine).
_HEROES = (
    ("ولد", "طفل", "أرنب", "قط", "دب", "سنجاب", "ثعلب", "فيل"),
    ("بنت", "طفلة", "أرنبة", "قطة", "غزالة", "بطة", "زرافة", "نعجة"),
)
_NAMES = (
    ("سامي", "عمر", "كريم", "يوسف", "زياد", "خالد", "باسم", "ماهر"),
    ("ليلى", "سلمى", "مريم", "هدى", "سارة", "زينب", "ريم", "هند"),
)
_FRIENDS = (
    ("القنفذ", "الحصان", "الخروف", "القرد", "الديك", "الجمل"),
    ("السلحفاة", "الدجاجة", "البقرة", "الحمامة", "العنزة", "النعامة"),
)
_THINGS = (("الكتاب", "القلم", "المفتاح", "الصندوق", "الطبل"), ("الكرة", "الدمية", "القبعة", "السلة", "الحقيبة"))
_WORDS = {
    "trait": ("صغير", "لطيف", "ذكي", "شجاع", "نشيط", "طيب", "مرح"),
    "home": ("بيت صغير", "كوخ جميل", "قرية هادئة", "مزرعة واسعة", "واد أخضر"),
    "landmark": ("النهر", "البحر", "الجبل", "البحيرة", "التل"),
    "hobby": ("الرسم", "القراءة", "الغناء", "الجري", "السباحة", "اللعب"),
    "place": ("الحديقة", "الغابة", "السوق", "الحقل", "البستان", "الشاطئ"),
    "food": ("التفاح", "الخبز", "التمر", "الجزر", "العنب", "الموز"),
    "spot": ("تحت الشجرة", "خلف الصخرة", "بين الأزهار", "قرب البئر", "فوق الجسر"),
    "parent": ("أم", "جدة", "أخت"),
}

_OPENINGS = (
    "كان يا ما كان، في قديم الزمان، $hero $trait{|ة} اسم{ه|ها} $name.",
    "كان يا ما كان، $hero $trait{|ة} اسم{ه|ها} $name.",
    "(كان يا ما كان، في بلاد بعيدة،|يحكى أنه|منذ زمن بعيد،) {كان|كانت} هناك $hero $trait{|ة} اسم{ه|ها} $name.",
)
_SETTING = (
    "{كان|كانت} $name {يعيش|تعيش} مع $parent{ه|ها} في $home قرب $landmark، و{يحب|تحب} $hobby كثيرا.",
    "(في صباح جميل|ذات يوم|في يوم مشمس|في أحد الأيام)، (ذهب|خرج){|ت} $name إلى $place.",
)
_PLOTS = (
    (
        "و{كان|كانت} {يحمل|تحمل} $thing، لكن<ه|ها> ضاع<|ت> في الطريق.",
        "(حزن{|ت} $name كثيرا|جلس{|ت} $name {يبكي|تبكي})، فجاء[|ت] $friend وقال[|ت]: «لا تحزن{|ي}، سأبحث معك».",
        "وبعد قليل، وجد[|ت] $friend $thing $spot.",
        "فرح{|ت} $name وقال{|ت}: «شكرا لك يا صديق[|ت]ي».",
        "وتعلم{|ت} $name أن الصديق وقت الضيق.",
    ),
    (
        "وهناك {رأى|رأت} $friend [يجلس|تجلس] $spot، و[كان جائعا|كانت جائعة] جدا.",
        "{كان|كانت} $name {يحمل|تحمل} بعض $food، فقال{|ت}: «تعال[|ي] نأكل معا».",
        "أكل[|ت] $friend حتى شبع[|ت]، ثم شكر[|ت] $name على كرم{ه|ها}.",
        "وتعلم{|ت} $name أن (المشاركة تجلب السعادة|الطعام أطيب مع الأصدقاء).",
    ),
    (
        "وفجأة سمع{|ت} صوتا ينادي: «ساعدوني، لقد وقعت في الحفرة!»",
        "(ركض|أسرع){|ت} $name نحو الصوت، فوجد{|ت} $friend [خائفا|خائفة].",
        "أحضر{|ت} $name (حبلا طويلا|غصنا قويا)، وسحب{|ت} $friend إلى الأعلى.",
        "قال[|ت] $friend: «شكرا لك، أنت {شجاع|شجاعة} حقا».",
        "وتعلم{|ت} $name أن مساعدة الآخرين عمل جميل.",
    ),
    (
        "وهناك وجد{|ت} بذرة صغيرة $spot، فزرع{|ت}ها أمام البيت.",
        "{سقى|سقت} $name البذرة كل يوم، لكنها لم تكبر.",
        "قالت $parent{ه|ها}: «اصبر{|ي} يا $name، فالزرع يحتاج إلى وقت».",
        "وبعد (أيام|أسابيع)، صارت البذرة زهرة (حمراء|صفراء|بيضاء) جميلة.",
        "وتعلم{|ت} $name أن الصبر مفتاح الفرج.",
    ),
    (
        "وهناك قابل{|ت} $friend، فقال[|ت] ل{ه|ها}: «هيا نتسابق إلى $landmark».",
        "ركض{|ت} $name بسرعة، لكن{ه|ها} تعثر{|ت} ووقع{|ت} على الأرض.",
        "لم {يستسلم|تستسلم} $name، بل قام{|ت} وأكمل{|ت} السباق.",
        "قال[|ت] $friend: «أحسنت يا $name!»",
        "وتعلم{|ت} $name أن المحاولة أهم من الفوز.",
    ),
    (
        "وهناك استعار{|ت} $thing من $friend، لكن<ه|ها> سقط<|ت> في الماء.",
        "خاف{|ت} $name قليلا، ثم قال{|ت}: «أنا {آسف|آسفة}، لقد سقط<|ت> $thing مني».",
        "ابتسم[|ت] $friend وقال[|ت]: «لا بأس، أنا [سعيد|سعيدة] لأنك قلت الحقيقة».",
        "وتعلم{|ت} $name أن الصدق (أجمل الأخلاق|طريق النجاة).",
    ),
    (
        "وفجأة (نزل المطر|هبت الريح)، ولم {يعرف|تعرف} $name طريق البيت.",
        "[رأى|رأت] $friend $name، فقال[|ت]: «لا {تخف|تخافي}، أنا أعرف الطريق».",
        "{مشى|مشت} $name خلف $friend حتى ظهر البيت من بعيد.",
        "وتعلم{|ت} $name أن طلب المساعدة ليس عيبا.",
    ),
)
_ENDINGS = (
    "وفي المساء، {حكى|حكت} ل$parent{ه|ها} ما حدث، ثم نام{|ت} {سعيدا|سعيدة}. النهاية.",
    "ومنذ ذلك اليوم، عاش{|ت} $name في سعادة وهناء. النهاية.",
    "وفي تلك الليلة، نام{|ت} $name و{هو يبتسم|هي تبتسم}. النهاية.",
)

_AGREEMENT = re.compile(r"([{\[<])(.*?)\|(.*?)[}\]>]")
_CHOICE = re.compile(r"\((.*?)\)")


def sample_stories(count: int, seed: int = 0) -> list[str]:
    """Write `count` synthetic stories. The same seed gives the same stories."""
    rng = random.Random(seed)
    return [_story(rng) for _ in range(count)]


def _story(rng: random.Random) -> str:
    hero, friend, thing = (rng.randrange(2) for _ in range(3))
    words = {slot: rng.choice(options) for slot, options in _WORDS.items()} | {
        "hero": rng.choice(_HEROES[hero]),
        "name": rng.choice(_NAMES[hero]),
        "friend": rng.choice(_FRIENDS[friend]),
        "thing": rng.choice(_THINGS[thing]),
    }
    gender = {"{": hero, "[": friend, "<": thing}
    text = " ".join((rng.choice(_OPENINGS), *_SETTING, *rng.choice(_PLOTS), rng.choice(_ENDINGS)))
    text = _AGREEMENT.sub(lambda match: match[2 + gender[match[1]]], Template(text).substitute(words))
    text = _CHOICE.sub(lambda match: rng.choice(match[1].split("|")), text)
    # A closing ta marbuta opens before a suffix: "her grandmother".
    return text.replace("ةه", "ته")
