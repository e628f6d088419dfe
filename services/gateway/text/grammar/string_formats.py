"""The formats of JSON Schema that are enforced, each as a regex for a whole string."""

HEX = "[0-9a-fA-F]"
LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = rf"(\d{{4}}-({DAY})|{LEAP_YEAR}-02-29)"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
GROUP = HEX + "{1,4}"
# With `::`, an IPv6 address has up to seven groups in all.
SHORT_IPV6 = [
    (f"({GROUP}:){{{n}}}:" if n else "::") + (f"(({GROUP}:){{0,{6 - n}}}{GROUP})?" if n < 7 else "")
    for n in range(8)
]
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({HOURS})?|{HOURS}|\d+W)",
    "email": rf"{ATOM}(\.{ATOM})*@{LABEL}(\.{LABEL})+",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": "|".join([f"({GROUP}:){{7}}{GROUP}", *SHORT_IPV6]),
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{HEX}{{2}})*",
}
