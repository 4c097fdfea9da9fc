"""Caption-like training sentences, put together from the gold sentences so that every tag is known.

The corpus is short conversation: pronouns, finite verbs, few modifiers. Captions are long noun phrases. In CCG a
phrase keeps its tags wherever it stands, and a participle keeps its own without "is", so phrases can be recombined.
"""

import random
import re
from collections.abc import Sequence

from dataset_scripts.supertags.parses import Parse
from dataset_scripts.supertags.tagger import as_caption

NOUN_MODIFIER, VERB_MODIFIER = r"(N\N)", r"((S\NP)\(S\NP))"
_AUXILIARY = re.compile(r"\(S\[dcl\]\\NP\)/\(S\[(ng|pss)\]\\NP\)")
_FINITE = re.compile(r"\(*S\[dcl\]\\NP(?!\[)")


def _entries(text: str) -> list[str]:
    """A `~` joins the words of one entry. Verbs are written plain, third person, participle."""
    return [entry.replace("~", " ") for entry in text.split()]


# Everyday words of captions that the corpus lacks or rarely has, in model-labelled classes.
SINGULAR_NOUNS = _entries("""
    man woman person boy girl child baby player dog cat bird horse cow bear zebra elephant skier surfer skateboarder
    snowboarder biker rider worker couple crowd building ceiling painting clothing living~room dining~table parking~lot
    parking~meter swimming~pool cutting~board fire~hydrant stop~sign street~sign traffic~light teddy~bear cell~phone
    tennis~court tennis~racket baseball~bat hot~dog remote~control sink stove counter toilet shower bathroom kitchen
    field beach wave slope ramp trick frisbee kite surfboard skateboard laptop bench train bus plane boat truck bike
    motorcycle street sidewalk road track park plate bowl pizza sandwich cake vase couch desk shirt jacket hat tie
    dress stick ball rock swing slide stand sign light top camera background distance air orange close-up t-shirt
""")
PLURAL_NOUNS = _entries("""
    people men women children kids boys girls players dogs cows sheep zebras birds skiers skis waves tracks signs
    lights buildings trees leaves rocks plants flowers vegetables oranges bananas drinks fries toppings cabinets
    windows chairs benches steps stairs shorts pants jeans sunglasses glasses kites boats cars buses bears woods
""")
MASS_NOUNS = _entries("water snow grass sand food fruit cheese broccoli luggage traffic tennis baseball soccer hair")
ADJECTIVES = _entries("""
    black white red blue green yellow brown orange pink purple grey gray tan silver large small big little young old
    tall long wooden grassy snowy sandy rocky busy empty open dark colorful asian blond striped stuffed crowded parked
    sliced colored smiling
""")
COLOURS = ADJECTIVES[:14]
SINGULAR_RELATIONS = _entries("""
    group bunch couple pair herd flock crowd pile row plate bowl piece slice cup glass box body picture photo view
    close~up side edge top middle back variety number set
""")
PLURAL_RELATIONS = _entries("lots pieces slices groups rows piles bunches types")
PREPOSITIONS = _entries("""
    in in in in in on on on on on with with with at at near by under behind beside over through across along down up
    into around against inside outside above off from to for onto towards past between next~to next~to out~of close~to
""")
POSITIONS = _entries("in~front on~top")
PARTICLES = _entries("up down out around off")
ADVERBS = _entries("together outside outdoors alone nearby")
# A prepositional phrase after one of these is its argument, as after "sitting" in most of the corpus.
PLACE_VERBS = _entries("""
    sit,sits,sitting sit,sits,sitting stand,stands,standing stand,stands,standing lie,lies,lying lay,lays,laying
    look,looks,looking lean,leans,leaning hang,hangs,hanging rest,rests,resting wait,waits,waiting talk,talks,talking
    stare,stares,staring go,goes,going pose,poses,posing
""")
INTRANSITIVE_VERBS = _entries("""
    walk,walks,walking run,runs,running jump,jumps,jumping play,plays,playing fly,flies,flying ride,rides,riding
    swim,swims,swimming graze,grazes,grazing ski,skis,skiing surf,surfs,surfing sleep,sleeps,sleeping
    smile,smiles,smiling drive,drives,driving travel,travels,traveling float,floats,floating dance,dances,dancing
    slide,slides,sliding leap,leaps,leaping splash,splashes,splashing race,races,racing skate,skates,skating
""")
TRANSITIVE_VERBS = _entries("""
    hold,holds,holding hold,holds,holding wear,wears,wearing ride,rides,riding play,plays,playing eat,eats,eating
    carry,carries,carrying catch,catches,catching throw,throws,throwing hit,hits,hitting swing,swings,swinging
    fly,flies,flying watch,watches,watching cut,cuts,cutting pull,pulls,pulling push,pushes,pushing take,takes,taking
    do,does,doing use,uses,using climb,climbs,climbing chase,chases,chasing cross,crosses,crossing kick,kicks,kicking
    show,shows,showing have,has,having perform,performs,performing
""")
PASSIVES = _entries("""
    filled~with covered~in covered~with topped~with dressed~in surrounded~by attached~to parked~on parked~in parked~at
    perched~on mounted~on decorated~with loaded~with made~of seated~at displayed~on stacked~on gathered~around
""")


class CaptionMaker:
    def __init__(self, gold: Sequence[Parse], rng: random.Random) -> None:
        self.rng = rng
        # Names are told by their capitals, and would teach nothing about captions.
        common = sorted({pair for sentence in gold for pair in sentence if re.fullmatch("[a-z~]{3,}", pair[0])})
        nouns = [token for token, tag in common if tag in ("N", "N/PP")]
        self.plurals = [noun for noun in nouns if re.search("[^sui]s$", noun)]
        self.singulars = [noun for noun in nouns if not noun.endswith(("s", "ing"))]
        self.adjectives = [token for token, tag in common if tag in ("N/N", r"S[adj]\NP") and "~" not in token]
        self.passives = [token for token, tag in common if tag == r"S[pss]\NP" and "~" not in token]
        self.corpus_verbs = {frame: _verbs(common, frame) for frame in ("", "/NP", "/PP")}
        self.participles = [phrase for sentence in gold if (phrase := _participle_phrase(sentence))]
        self.predicates = [phrase for sentence in gold if (phrase := _singular_predicate(sentence))]

    def caption(self) -> Parse:
        plural = self._chance(0.25)
        subject = self._noun_phrase(plural)
        shape = self.rng.choices(
            ["nouns", "participle", "progressive", "finite", "gold participle", "gold finite", "copula", "there"],
            [20, 30, 10, 18, 10, 6, 3, 3],
        )[0]
        if shape == "nouns":
            return subject + self._modifiers(NOUN_MODIFIER, [1, 5, 4, 1])
        if not plural and shape != "gold finite" and self._chance(0.1):
            subject, plural = [*subject, ("and", "conj"), *self._noun_phrase(False)], True
        subject += self._modifiers(NOUN_MODIFIER, [14, 5, 1])
        if self._chance(0.015):
            subject.append((self.rng.choice(ADVERBS), NOUN_MODIFIER[1:-1]))
        be = "are" if plural else "is"
        if shape == "gold participle" and self.participles:
            return subject + self.rng.choice(self.participles) + self._modifiers(VERB_MODIFIER, [1, 1])
        if shape == "gold finite" and self.predicates and not plural:
            return subject + self.rng.choice(self.predicates)
        if shape == "copula":
            return [*subject, (be, r"(S[dcl]\NP)/PP"), *self._prepositional("PP")]
        if shape == "there":
            rest = self._verb_phrase("ng") if self._chance(0.5) else []
            return [("there", "NP[thr]"), (be, r"(S[dcl]\NP[thr])/NP"), *subject, *rest]
        if shape in ("finite", "gold finite"):
            if self._chance(0.15):
                subject += [("wearing", r"(S[ng]\NP)/NP"), *self._object()]
            return subject + self._verb_phrase("dcl", plural)
        form = "pss" if self._chance(0.2) else "ng"
        if form == "pss" and self._chance(0.15):
            auxiliary = [(be, r"(S[dcl]\NP)/(S[ng]\NP)")] if shape == "progressive" else []
            subject += [*auxiliary, ("being", r"(S[ng]\NP)/(S[pss]\NP)")]
        elif shape == "progressive":
            if self._chance(0.15):
                subject.append(("that", r"(N\N)/(S[dcl]\NP)"))
            subject.append((be, rf"(S[dcl]\NP)/(S[{form}]\NP)"))
        return subject + self._verb_phrase(form)

    def _verb_phrase(self, form: str, plural: bool = False, extend: bool = True) -> Parse:
        result = rf"S[{form}]\NP"
        column = 2 if form == "ng" else int(form == "dcl" and not plural)

        def verb(verbs: list[str], arguments: str) -> tuple[str, str]:
            of_corpus = self.corpus_verbs[arguments][column] if arguments in self.corpus_verbs else []
            word = self._pick([forms.split(",")[column] for forms in verbs], of_corpus, 0.7)
            return word, f"({result}){arguments}" if arguments else result

        frame = self.rng.random()
        if form == "pss":
            participle, preposition = self.rng.choice(PASSIVES).split()
            phrase = [(participle, f"({result})/PP"), (preposition, "PP/NP"), *self._object()]
            if self.passives and self._chance(0.25):
                phrase = [(self.rng.choice(self.passives), result), *self._prepositional(VERB_MODIFIER)]
        elif frame < 0.3:
            phrase = [verb(PLACE_VERBS, "/PP"), *self._prepositional("PP")]
        elif frame < 0.36:
            verbs = self.rng.choice([PLACE_VERBS, INTRANSITIVE_VERBS])
            phrase = [
                verb(verbs, "/PR"),
                (self.rng.choice(PARTICLES), "PR"),
                *self._modifiers(VERB_MODIFIER, [1, 3]),
            ]
        elif frame < 0.58:
            phrase = [verb(INTRANSITIVE_VERBS, ""), *self._modifiers(VERB_MODIFIER, [1, 6])]
        else:
            phrase = [verb(TRANSITIVE_VERBS, "/NP"), *self._object()]
        if self._chance(0.04):
            phrase.append((self.rng.choice(ADVERBS), VERB_MODIFIER[1:-1]))
        phrase += self._modifiers(VERB_MODIFIER, [10, 8, 1] if extend else [3, 1])
        return phrase + self._continuation(form, plural) if extend and self._chance(0.22) else phrase

    def _continuation(self, form: str, plural: bool) -> Parse:
        kind = self.rng.random()
        if kind < 0.3:
            return [("and", "conj"), *self._verb_phrase(form, plural, extend=False)]
        if kind < 0.55:
            return self._verb_phrase(self.rng.choice(["ng", "ng", "pss"]), extend=False)
        if kind < 0.7:
            return [("while", rf"{VERB_MODIFIER}/(S[ng]\NP)"), *self._verb_phrase("ng", extend=False)]
        if kind < 0.85:
            return [("to", r"(S[to]\NP)/(S[b]\NP)"), *self._verb_phrase("b", extend=False)]
        clause = self._noun_phrase(False) + self._verb_phrase("dcl", extend=False)
        return [(self.rng.choice(["while", "as"]), f"{VERB_MODIFIER}/S[dcl]"), *clause]

    def _modifiers(self, result: str, count_weights: list[int]) -> Parse:
        count = self.rng.choices(range(len(count_weights)), count_weights)[0]
        return [pair for _ in range(count) for pair in self._prepositional(result)]

    def _prepositional(self, result: str) -> Parse:
        if self._chance(0.08):
            preposition, position = self.rng.choice(POSITIONS).split()
            return [(preposition, f"{result}/NP"), (position, "N/PP"), ("of", "PP/NP"), *self._object()]
        if result == NOUN_MODIFIER and self._chance(0.06):
            if self._chance(0.5):
                return [("in", f"{result}/NP"), (self.rng.choice(COLOURS), "N")]
            return [("full", r"(S[adj]\NP)/PP"), ("of", "PP/NP"), *self._noun_phrase(True)]
        is_attribute = result == NOUN_MODIFIER and self._chance(0.35)
        first, *second = ["with"] if is_attribute else self.rng.choice(PREPOSITIONS).split()
        start = [(first, f"{result}/PP"), (second[0], "PP/NP")] if second else [(first, f"{result}/NP")]
        return start + self._object()

    def _object(self) -> Parse:
        kind = self.rng.random()
        if kind < 0.04:
            return [(self.rng.choice(["it", "it", "them", "him", "her", "another"]), "NP")]
        if kind < 0.1:
            owner = [(self.rng.choice(["his", "her", "its", "their"]), "NP/(N/PP)")]
            if self._chance(0.2):
                owner = [*self._noun_phrase(False), ("'s", r"(NP/(N/PP))\NP")]
            return owner + self._adjectives() + self._noun(self._chance(0.3), "N/PP")
        if kind < 0.18:
            phrase = [(self.rng.choice(MASS_NOUNS), "N")]
            phrase = [("the", "NP/N"), *phrase] if self._chance(0.5) else phrase
        else:
            phrase = self._noun_phrase(self._chance(0.25))
        if self._chance(0.1):
            # A list has lost its commas: "a desk a chair and a lamp".
            middle = self._noun_phrase(False) if self._chance(0.15) else []
            phrase += [*middle, ("and", "conj"), *self._noun_phrase(self._chance(0.4))]
        return phrase

    def _noun_phrase(self, plural: bool) -> Parse:
        if self._chance(0.12):
            relation = self.rng.choice(PLURAL_RELATIONS if plural else SINGULAR_RELATIONS)
            noun = self._adjectives()[:1] + as_caption([(relation, "N/PP")])
            noun += [("of", "PP/NP"), *self._noun_phrase(self._chance(0.6))]
        else:
            noun = self._adjectives() + self._noun(plural, "N")
        if plural:
            determiner = self.rng.choice(["", "", "", "", "the", "some", "two", "two", "three", "several", "many"])
        else:
            article = "an" if noun[0][0][0] in "aeiou" else "a"
            determiner = self.rng.choices([article, "the", "", "this", "another"], [30, 10, 3, 1, 1])[0]
        tag = "N/N" if determiner in ("two", "three", "several", "many") else "NP/N"
        return [(determiner, tag), *noun] if determiner else noun

    def _adjectives(self) -> Parse:
        if self._chance(0.04):
            first, second = self.rng.sample(COLOURS, 2)
            return [(first, "N/N"), ("and", "conj"), (second, "N/N")]
        count = self.rng.choices([0, 1, 2], [13, 6, 1])[0]
        return [(self._pick(ADJECTIVES, self.adjectives), "N/N") for _ in range(count)]

    def _noun(self, plural: bool, tag: str) -> Parse:
        singulars = (SINGULAR_NOUNS, self.singulars)
        noun = self._pick(PLURAL_NOUNS, self.plurals) if plural else self._pick(*singulars)
        if self._chance(0.12):
            noun = f"{self._pick(*singulars)} {noun}"
        return as_caption([(noun, tag)])

    def _pick(self, of_captions: list[str], of_corpus: list[str], caption_share: float = 0.5) -> str:
        return self.rng.choice(of_captions if self._chance(caption_share) or not of_corpus else of_corpus)

    def _chance(self, probability: float) -> bool:
        return self.rng.random() < probability


def _verbs(tokens: Parse, arguments: str) -> list[list[str]]:
    """The corpus's verbs that take these arguments: plain forms, third persons and participles."""

    def of_form(form: str) -> list[str]:
        wanted = rf"(S[{form}]\NP){arguments}" if arguments else rf"S[{form}]\NP"
        return [token for token, tag in tokens if tag == wanted and "~" not in token]

    plain = of_form("b")
    third_person = [f"{verb}s" for verb in plain if verb[-1] not in "hosxyz" and verb != "have"]
    return [plain, third_person + [verb for verb in of_form("dcl") if verb.endswith("s")], of_form("ng")]


def _participle_phrase(sentence: Parse) -> Parse:
    """From a statement "X is doing Y" or "X was done by Y", what follows the auxiliary."""
    if sentence[-1][0] == "." and all(token != "," for token, _ in sentence):
        for index, (_, tag) in enumerate(sentence[:-1]):
            if (form := _AUXILIARY.fullmatch(tag)) and sentence[index + 1][1].lstrip("(").startswith(f"S[{form[1]}]"):
                return as_caption(sentence[index + 1 :])
    return []


def _singular_predicate(sentence: Parse) -> Parse:
    """From a statement "He does Y", what follows the pronoun or name."""
    if len(sentence) > 2 and sentence[0][0] in ("He", "She", "Tom", "Mary") and sentence[-1][0] == ".":
        verb, tag = sentence[1]
        if verb.isalpha() and _FINITE.match(tag):
            return as_caption(sentence[1:])
    return []


def with_contractions(sentence: Parse) -> Parse:
    """Joins "is n't" into "isn't", as `split_words` leaves it, with the tag of the verb."""
    joined: Parse = []
    for token, tag in sentence:
        if token == "n't" and joined:
            joined[-1] = (joined[-1][0] + token, joined[-1][1])
        else:
            joined.append((token, tag))
    return joined
