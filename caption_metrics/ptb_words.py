"""The closed classes of words that the reference tokenizer knows. Case does not count, except inside brackets."""

# ruff: noqa: SIM905

# Abbreviations keep their full stop. These may also end a sentence, so a letter right after the stop is a new word.
CLOSING_ABBREVIATIONS = r"""
    jan feb mar apr jun jul aug sep sept oct nov dec   mon tue tues wed thu thurs fri
    ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt wis wisc
    wyo [A]rk [A]z [D]el [I]ll [L]a [M]ass [M]iss [O]re [P]a [T]ex [W]ash
    assn bancorp bhd bros co corp cos inc intl ltd plc pp?t[ey]s? sys univ
    bldg blvd rd rt sq   ed\.d esq jr ph\.d sr   al est etc ext seq tel
""".split()

# These stand before a name.
LEADING_ABBREVIATIONS = r"""
    dr drs hon messrs mlle mme mr mrs ms msgr prof profs rev   alex jos wm
    adj adm adv asst atty attys brig capt cmdr col comdr cpl det ens gen gov govs insp lieut lt maj pfc pres pvt rep
    reps sen sens sfc sgt spc supt supts treas
    ave ft mt st ste   assoc cie dept elec invt m[ft]g natl   a\.k\.a cf ph vs
""".split()

# These are abbreviations only before a number.
NUMBERING_ABBREVIATIONS = "art ca fig figs no nos op pp prop".split()

# With a capital, these show that the stop in "plan B." ended a sentence, and was not an initial's.
SENTENCE_OPENERS = r"""
    a about according additionally after an as at but earlier he her here however if in it last many more mr\. ms\. now
    once one other our she since so some such that the their then there these they this we what when while yet you
""".split()

# Two words written as one. The first has three letters.
FUSED_WORDS = "cannot gimme gonna gotta lemme wanna".split()

# An apostrophe inside or at an end of these does not split them.
ELIDED_WORDS = r"cont'd\.? nor'easter c'est c'mon e'er s'mores ev'ry li'l nat'l".split()

FILE_EXTENSIONS = """
    bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl png ppt ps py sql
    tar txt wav x xml zip
""".split()
