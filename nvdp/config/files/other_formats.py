"""This module names the format of a file that holds the plugin's settings in a way that nvdp does not read.

Such a file would otherwise be refused for a YAML error, or for its keys, which sends its owner the wrong way.
"""

import re

from nvdp.support.errors import InputError
from nvdp.support.reasons import ReasonType

OTHER_FORMAT = ReasonType(
    "OtherFormat",
    "{where}: this looks like {format}, which nvdp does not read; {fix}",
    "The file is no config, ConfigMap, release or set of chart values. The message says how to get one.",
)

_FROM_THE_RELEASE = "give the values that it sets, or the output of `helm get values RELEASE -o yaml`"
# A line that gives the format away, the format, and the fix.
_SIGNS = (
    (
        r'^((resource|module|provider|variable|data|output)( +"[^"\n]*"){1,2}|locals|terraform) *\{'
        r'|^ {0,16}"helm_release" *:',
        "Terraform",
        _FROM_THE_RELEASE,
    ),
    (r"^releases:[ \r]*\n {0,8}(- |#)", "a helmfile", "give the output of `helmfile write-values`"),
    (r"^ {0,8}(\$ )?(sudo )?helm +(install|upgrade|template) ", "a shell command", _FROM_THE_RELEASE),
    (r"^\[settings\.[-\w.\"]+\]", "Bottlerocket's TOML", "write the same settings as a YAML config"),
    (r"^ {0,80}(\{\{|\{%|%\{)|: {1,8}\{\{[- .$]", "an unrendered template", "give what it renders"),
)


def refuse_if_known(text: str, file: str) -> None:
    """For a text that could not be read."""
    for sign, name, fix in _SIGNS:
        if found := re.search(sign, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(OTHER_FORMAT(where=f"{file}:{line}", format=name, fix=fix))
