"""Checks the package structure against docs/architecture.md: import direction, torch imports and family names."""

import ast
import re
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import sdcli
from sdcli.families.detection import FAMILY_TITLES
from sdcli.families.registry import FAMILIES

ROOT = Path(sdcli.__file__).parent
SYNTAX_TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in sorted(ROOT.rglob("*.py"))}
INTRODUCTION = (ROOT.parent / "docs/architecture.md").read_text("utf-8").split("\n## ")[0]
TORCH_COLUMN_BY_PACKAGE = dict(re.findall(r"^\| `(\w+)` \|.*\| ([^|]+) \|$", INTRODUCTION, re.MULTILINE))
TOP_LEVEL_MODULES = ["atomic_write", "chunking", "quoting", "errors", "__init__"]
LAYER_ORDER = ["__main__", *TORCH_COLUMN_BY_PACKAGE, *TOP_LEVEL_MODULES]

FAMILY_NAME = re.compile(
    r"flux|kontext|chroma|sd_?[123]|sdxl|qwen|longcat|z.?image|hunyuan|sense.?nova|\bwan(?!t)", re.IGNORECASE
)
# `options` has sd-cli's flags and values, some of which are named after a family.
FAMILY_SPECIFIC_FILE = re.compile(r"families/\w+/|(networks|tokenization|options)/")
# The other files that may name a family, with the reason.
FILES_NAMING_FAMILIES = {
    "families/registry.py": "the list of families",
    "conversion/tensor_names.py": "the tensor names of sd-cli",
    "families/detection.py": "published text encoders",
    "families/unsupported.py": "relatives of supported families",
    "families/unsupported_signatures.py": "relatives of supported families",
    "families/mmdit_signatures.py": "the layouts of a shared network",
    "families/addons.py": "the FLUX ControlNet",
    "families/flow_schedule.py": "the flux2 scheduler",
    "families/flow_spec.py": "shared text encoders and autoencoders",
    "families/latent_config.py": "the latent scale of TAESDXL",
    "families/roles.py": "tensor prefixes of shared text encoders",
    "pipelines/diffusion_transformer.py": "the FLUX ControlNet",
    "pipelines/vision_language.py": "a shared text encoder",
    "cli/commands/inspect.py": "the FLUX ControlNet",
    "checkpoints/directories.py": "the auxiliary files to download with a model, by its model_type",
    "image_metadata/comfyui_workflow.py": "ComfyUI's node types",
    "image_metadata/replay.py": "how other programs name model files",
    "sampling/sigma_tables.py": "published noise levels",
    "sampling/schedules.py": "schedulers, which any family may use",
}


def get_package(file):
    return file.split("/")[0].removesuffix(".py")


def iter_imports(node, is_deferred=False):
    """Yield each imported name, and whether importing the module itself skips that import."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, is_deferred) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level
        yield from ((f"{node.module}.{alias.name}", is_deferred) for alias in node.names)
    else:
        is_type_checking = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in ast.iter_child_nodes(node):
            yield from iter_imports(child, is_deferred or is_type_checking or isinstance(node, ast.FunctionDef))


@cache
def imports_torch(file):
    """Return whether importing `file` imports torch, directly or transitively."""
    names = [name for name, is_deferred in iter_imports(SYNTAX_TREES[file]) if not is_deferred]
    if any(name.split(".")[0] == "torch" for name in names):
        return True
    modules = {module for name in names for module in (name, name.rpartition(".")[0]) if module.startswith("sdcli.")}
    imported_files = (module.removeprefix("sdcli.").replace(".", "/") + ".py" for module in modules)
    return any(imports_torch(imported_file) for imported_file in imported_files if imported_file in SYNTAX_TREES)


def iter_identifiers_and_strings(tree):
    """Yield the names and strings in `tree`, except docstrings and messages, which may give examples."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in set(ast.walk(tree)) - docstrings:
        texts = (value for _, value in ast.iter_fields(node) if isinstance(value, str))
        yield from (text.replace("_", " ") for text in texts if not re.search(r"\b(a|is|with) ", text))


def test_packages_import_only_from_lower_layers():
    assert set(map(get_package, SYNTAX_TREES)) == set(LAYER_ORDER)
    violations = []
    for file, tree in SYNTAX_TREES.items():
        higher_layers = LAYER_ORDER[: LAYER_ORDER.index(get_package(file))]
        for name, _ in iter_imports(tree):
            if name.startswith("sdcli.") and name.split(".")[1] in higher_layers:
                violations.append(f"{file}: {name}")
    assert not violations


def test_only_the_documented_modules_import_torch():
    for package, column in TORCH_COLUMN_BY_PACKAGE.items():
        file_names = {Path(file).name for file in SYNTAX_TREES if get_package(file) == package and imports_torch(file)}
        if column == "yes":
            assert file_names, package
            continue
        patterns = re.findall(r"`(.+?)`", column)
        assert not [name for name in file_names if not any(fnmatch(name, pattern) for pattern in patterns)], package
        assert all(any(fnmatch(name, pattern) for name in file_names) for pattern in patterns), package


def test_specs_configs_and_prompt_templates_do_not_import_torch():
    files = [file for file in SYNTAX_TREES if file.endswith(("/spec.py", "config.py", "/prompt_template.py"))]
    assert files
    assert not list(filter(imports_torch, files))


def test_shared_code_does_not_name_families():
    shared_files = (file for file in SYNTAX_TREES if not FAMILY_SPECIFIC_FILE.match(file))
    actual = {
        file for file in shared_files if any(map(FAMILY_NAME.search, iter_identifiers_and_strings(SYNTAX_TREES[file])))
    }
    assert actual == FILES_NAMING_FAMILIES.keys()


def test_every_family_has_a_title_and_matches_the_name_pattern():
    assert all(family.name in FAMILY_TITLES and FAMILY_NAME.search(family.name) for family in FAMILIES)


def test_every_family_directory_is_registered_and_has_its_pipelines():
    directories = {file.split("/")[1] for file in SYNTAX_TREES if fnmatch(file, "families/*/*.py")}
    assert directories == {type(family).__module__.split(".")[2] for family in FAMILIES}
    for family in FAMILIES:
        directory, class_name = family.pipeline_path.split(":")
        statements = SYNTAX_TREES[f"families/{directory}/pipeline.py"].body
        assert class_name in {node.name for node in statements if isinstance(node, ast.ClassDef)}
