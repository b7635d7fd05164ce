"""The English words that the rules for names and documents lean on."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MONTHS = _words(
    "January February March April May June July August September October November December"
)
NUMBERS = _words(  # "One" is seldom a count.
    """two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"""
)
SCALES = _words("hundred thousand million billion trillion")
ABBREVIATIONS = _words("Dr Mr Mrs Ms Prof St Mt Jr Sr Gen Col Lt Capt Rev Sen Gov Vol vs")
PARTICLES = _words("of the de del della der den di da do dos du la le van von bin ibn y upon")
NEGATIONS = _words("not no never none neither nor cannot without least except")
# Words that say nothing of a question's subject, and that are no name at a sentence's start.
COMMON = NEGATIONS | _words(
    """a about according after all also although am an and another answer any are as at based be
    because been before being below besides between born both but by called can certainly could
    currently dear despite did do does during each either even every finally first following for
    from given had has have he hello her here hey hi his how however i if in into is it its just
    known let like located many may me might more most much must my name named nothing now of okay
    on once one only or other our out over please question released s she should since so some
    sorry such sure t tell than thank thanks that the their them then there these they this those
    though through to today under unfortunately until up us was we well were what when where which
    while who whom whose why will with within would written yes yet you your"""
)
