import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from caption_common.messages import PACKAGES
from modeling_captioning.loading import ARCHITECTURES
from modeling_captioning.model_folder import save_code
from tests.paths import ROOT
from trainers import StockCaptioner
from trainers.ensemble import Ensemble


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_down_the_list_of_packages(package):
    forbidden = set(PACKAGES if package == "modeling_captioning" else PACKAGES[: PACKAGES.index(package)])
    files = list((ROOT / package).rglob("*.py"))
    assert files
    assert {file.name: found for file in files if (found := forbidden & set(imported_packages(file)))} == {}


@pytest.mark.parametrize("model_class", ARCHITECTURES.values())
def test_a_model_folder_carries_at_most_16_files_of_code_and_none_that_uploads(model_class, tmp_path):
    save_code(model_class, tmp_path)
    code = [file.read_text(encoding="utf-8") for file in tmp_path.glob("*.py")]
    assert 10 < len(code) <= 16
    assert not re.findall("upload_file|upload_folder|create_commit|create_repo|HfApi", "".join(code))


def test_nothing_outside_its_own_file_asks_what_kind_a_model_is():
    kinds = {kind.__name__ for kind in (*ARCHITECTURES.values(), StockCaptioner, Ensemble)}
    kinds |= {kind.config_class.__name__ for kind in ARCHITECTURES.values()}
    kinds |= {kind.config_class.model_type for kind in ARCHITECTURES.values()} - ARCHITECTURES.keys()
    questions = []
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        own = {node.name for node in tree.body if isinstance(node, ast.ClassDef)}
        for node in ast.walk(tree):
            is_check = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
            is_question = is_check or isinstance(node, ast.Compare | ast.MatchClass)
            if is_question and not own & kinds and kinds & set(re.findall(r"[\w-]+", ast.unparse(node))):
                questions.append(f"{file.name}: {ast.unparse(node)}")
    assert questions == []


def test_no_modules_or_subpackages_import_each_other():
    files = [file.relative_to(ROOT) for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    modules = {".".join(file.with_suffix("").parts).removesuffix(".__init__"): file for file in files}
    graph = defaultdict(set)
    for module, file in modules.items():
        for node in ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
                names = [own if (own := f"{source}.{alias.name}") in modules else source for alias in node.names]
                for other in modules.keys() & names:
                    graph[module].add(other)
                    if (theirs := modules[other].parent) != file.parent and theirs.parent == file.parent.parent:
                        graph[file.parent].add(theirs)
    assert len(graph) > 100
    TopologicalSorter(graph).prepare()
