"""Completion scripts, made from the flag table. The only program that they run is `sdcli --list-devices`."""

import shlex
from typing import NamedTuple

from sdcli.options.flag import Flag
from sdcli.options.table import FLAGS

HEADING = "# Made by `sdcli --completions {}`; do not edit."
COMMANDS = ("sdcli", "sd-cli")


class Offer(NamedTuple):
    words: tuple[str, ...] = ()
    endings: tuple[str, ...] = ()  # of files; folders are offered with them
    folders: bool = False
    devices: bool = False


BY_METAVAR = {
    "MODEL": Offer(endings=("safetensors", "ckpt", "pt", "pth", "bin", "gguf", "json")),
    "IMAGE": Offer(endings=("png", "jpg", "jpeg", "webp")),
    "TXT": Offer(endings=("txt",)),
    "JOBS": Offer(endings=("txt", "jsonl")),
    "TOML": Offer(endings=("toml",)),
    "DIR": Offer(folders=True),
    "DEVICES": Offer(devices=True),
    "PLACES": Offer(("disk",), devices=True),
    "UPSCALER": Offer(("Latent", "Lanczos", "Nearest")),
    "MODES": Offer(("layer", "row")),
}


def offer(flag: Flag) -> Offer:
    found = BY_METAVAR.get(flag.metavar, Offer(flag.choices))
    return found._replace(words=("demo",)) if flag.name == "--model" else found


def bash() -> str:
    cases = []
    for flag in filter(lambda flag: flag.takes_value, FLAGS.values()):
        found = offer(flag)
        settings = {"words": " ".join(found.words), "endings": "|".join(found.endings)}
        actions = [f"{name}={shlex.quote(value)}" for name, value in settings.items() if value]
        actions += ["endings=/"] * found.folders + ["devices=1"] * found.devices
        cases.append(f"        {'|'.join(flag.names.split())}) {' '.join([*actions, ';;'])}")
    names = " ".join(name for flag in FLAGS.values() for name in flag.names.split())
    return f"""_sdcli() {{
    local current=$2 words='' endings='' devices='' path
    case $3 in
{chr(10).join(cases)}
        *) words='{names} --help' ;;
    esac
    [[ -z $devices ]] || words+=" $(command "$1" --list-devices 2>/dev/null | cut -f1)"
    COMPREPLY=($(compgen -W "$words" -- "$current"))
    [[ -n $endings ]] || return 0
    compopt -o filenames 2>/dev/null
    while IFS= read -r path; do
        [[ -d ${{path/#\\~/$HOME}} || $path =~ \\.($endings)$ ]] && COMPREPLY+=("$path")
    done < <(compgen -f -- "$current")
    return 0
}}
complete -F _sdcli {" ".join(COMMANDS)}
"""


def zsh() -> str:
    specifications = []
    for flag in FLAGS.values():
        found = offer(flag)
        actions = [f"words:value:({' '.join(found.words)})"] * bool(found.words)
        actions += [f'files:file:_files -g "*.({"|".join(found.endings)})(-.)"'] * bool(found.endings)
        actions += ["folders:folder:_files -/"] * found.folders + ["devices:device:_sdcli_devices"] * found.devices
        action = f"_alternative {shlex.join(actions)}".replace(":", "\\:") if actions else " "
        value = f":{flag.metavar.lower() or 'value'}:{action}" if flag.takes_value else ""
        summary = flag.help.replace("[", "\\[").replace("]", "\\]").replace(":", "\\:")
        specifications += [shlex.quote(f"*{name}[{summary}]{value}") for name in flag.names.split()]
    arguments = " \\\n        ".join([*specifications, "'--help[Print the flags.]'"])
    return f"""_sdcli_devices() {{
    compadd "$@" -- ${{(f)"$(command $service --list-devices 2>/dev/null | cut -f1)"}}
}}

_sdcli() {{
    _arguments \\
        {arguments}
}}

if [[ $funcstack[1] == _sdcli ]]; then _sdcli "$@"; else compdef _sdcli {" ".join(COMMANDS)}; fi
"""


def fish() -> str:
    lines = ["complete -c sdcli -f", "complete -c sdcli -l help -d 'Print the flags.'"]
    for flag in FLAGS.values():
        found = offer(flag)
        names = [part for name in flag.names.split() for part in ("-l" if name[1] == "-" else "-s", name.lstrip("-"))]
        sources = [*found.words, *["(__fish_complete_directories)"] * found.folders]
        sources += [f"(__sdcli_files {' '.join(found.endings)})"] * bool(found.endings)
        sources += ["(command sdcli --list-devices 2>/dev/null)"] * found.devices
        values = ["-x"] * flag.takes_value + ["-a", " ".join(sources)] * bool(sources)
        lines.append(shlex.join(["complete", "-c", "sdcli", *names, *values, "-d", flag.help]))
    return f"""function __sdcli_files
    __fish_complete_path (commandline -ct) | string match -re '(/|\\.('(string join '|' $argv)'))(\\t|$)'
end

{chr(10).join(lines)}
complete -c sd-cli -w sdcli
"""


def script(shell: str) -> str:
    first = f"#compdef {' '.join(COMMANDS)}\n" * (shell == "zsh")
    return f"{first}{HEADING.format(shell)}\n\n{ {'bash': bash, 'zsh': zsh, 'fish': fish}[shell]() }"
