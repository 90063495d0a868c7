"""`ruqlm push`, with the real client against the stand-in."""

import json
import re

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ruqlm_base.errors import RuqLMError
from ruqlm_hf import export_model, load_model, push_model
from tests.hub_standin import READ_ONLY_TOKEN, TOKEN

IDS = torch.tensor([[1, 40, 41, 42]])


def failure(result):
    """The one line that a failed push ends with."""
    assert result.code == 1 and not result.out and TOKEN not in result.err
    return re.fullmatch("error: (.*)", result.err.splitlines()[-1])[1]


def test_a_push_is_private_and_sends_the_model_and_nothing_else(cli, hub, save, arch, tmp_path):
    model, folder = save(arch)
    wanted = {path.name for path in folder.iterdir()} | {"LICENSE"}
    (folder / "LICENSE").write_text("the owner's choice")
    (folder / "checkpoints").mkdir()
    for name in ("run.json", "metrics.jsonl", "corpus.txt", "optimizer.pt", "training_args.bin", "train.py", ".env"):
        (folder / name).write_text("secret")
    for name in ("checkpoints/model.safetensors", "optimizer.safetensors", "notes.md", "data.json"):
        (folder / name).write_text("secret")
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "special_tokens_map_file")):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | {key: str(tmp_path)}))

    result = cli("push", folder, "tales", "--message", "First")
    assert (result.code, result.out) == (0, f"{hub.url}/owner/tales\n")
    repo = hub.models["owner/tales"]
    assert repo.private and [message for message, _ in repo.commits] == ["First"]
    assert repo.files.keys() == wanted
    assert not [name for name, content in repo.files.items() if str(tmp_path).encode() in content]
    assert b'source = "owner/tales"' in repo.files["README.md"]
    assert 'source = "."' in (folder / "README.md").read_text(encoding="utf-8")
    torch.testing.assert_close(load_model("owner/tales")(IDS).logits, model(IDS).logits)


def test_a_public_repository_gets_nothing_without_the_flag(cli, hub, save):
    _, folder = save()
    hub.seed("owner/tales", {})
    assert "owner/tales is public, so nothing was uploaded; pass --public" in failure(cli("push", folder, "tales"))
    assert not [path for _, path in hub.requests if re.search("validate-yaml|preupload|commit", path)]
    for name in ("owner/tales", "owner/new"):
        assert cli("push", folder, name, "--public").code == 0
        assert not hub.models[name].private and "model.safetensors" in hub.models[name].files


def test_the_flag_never_opens_a_repository_that_was_private(cli, hub, save):
    hub.seed("owner/tales", {"diary.txt": "secret"}, private=True)
    result = cli("push", save()[1], "owner/tales", "--public")
    assert result.code == 0 and "was private and stays so" in result.err
    assert hub.models["owner/tales"].private


def test_a_second_model_leaves_nothing_of_the_first_that_would_load_in_its_place(hub, save):
    hub.seed("owner/tales", {"notes.txt": "kept"}, private=True)
    push_model(save()[1], "owner/tales")
    model, folder = save("nanoslm", name="second")
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="50KB")
    for _ in range(2):
        push_model(folder, "owner/tales")
    torch.testing.assert_close(load_model("owner/tales")(IDS).logits, model(IDS).logits)
    assert "notes.txt" in hub.models["owner/tales"].files and len(hub.models["owner/tales"].commits) == 2


def test_an_adapter_never_loads_in_place_of_the_model_beside_it(hub, save):
    base, folder = save()
    push_model(folder, "owner/base")
    base.name_or_path = "owner/base"
    adapted = get_peft_model(base, LoraConfig(init_lora_weights=False))
    adapted.push_to_hub("owner/tales", private=True)
    model, folder = save(name="second")
    with torch.no_grad():
        model.model.norm.weight *= 2
    model.save_pretrained(folder)
    push_model(folder, "owner/tales")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("owner/tales")(IDS).logits, model(IDS).logits)

    adapted.save_pretrained(folder)
    with pytest.raises(RuqLMError, match="holds an adapter as well as a model"):
        load_model(folder)


@pytest.mark.parametrize(("head", "gets_card"), [("ForCausalLM", True), ("ForSequenceClassification", False)])
def test_a_bare_save_of_any_head_can_be_pushed(cli, hub, tiny_model, head, gets_card, tmp_path):
    tiny_model("nanoslm", head).save_pretrained(tmp_path)
    result = cli("push", tmp_path, "owner/bare")
    assert result.code == 0 and "holds no tokenizer" in result.err
    assert hub.models["owner/bare"].files.keys() == {path.name for path in tmp_path.iterdir()} | set(
        ["README.md"] * gets_card
    )


def test_a_stock_export_can_be_pushed(hub, save, arch, tmp_path):
    export_model(save(arch)[1], "stock", tmp_path / "stock")
    push_model(tmp_path / "stock", "owner/stock")
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= hub.models["owner/stock"].files.keys()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\n")])
def test_a_card_that_was_edited_on_windows_is_published_as_a_clean_one(hub, save, encoding, newline):
    _, folder = save(chat=True)
    push_model(folder, "owner/tales")
    (folder / "README.md").write_text((folder / "README.md").read_text("utf-8"), encoding, newline=newline)
    push_model(folder, "owner/tales")
    assert len(hub.models["owner/tales"].commits) == 1


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("model.safetensors", b"cut", "truncated"),
        ("model.safetensors", None, "holds no model.safetensors"),
        ("tokenizer.json", b"{", "tokenizer cannot be loaded"),
        ("heads.py", None, "lacks heads.py"),
        ("config.json", None, "holds no config.json"),
        ("README.md", "قصة".encode("cp1256"), "not UTF-8"),
    ],
)
def test_a_damaged_folder_is_refused_before_the_hub_hears_of_it(cli, hub, save, name, content, reason):
    _, folder = save()
    (folder / name).write_bytes(content) if content else (folder / name).unlink()
    assert reason in failure(cli("push", folder, "owner/tales"))
    assert not hub.requests


@pytest.mark.parametrize(
    ("token", "repo", "reason"),
    [
        ("", "owner/tales", "no Hugging Face token was found; run `hf auth login`"),
        ("hf_expired", "owner/tales", r"refused owner/tales \(401: Invalid credentials.*wrong or has expired"),
        (READ_ONLY_TOKEN, "owner/tales", r"refused owner/tales \(403: .*may write there"),
        (READ_ONLY_TOKEN, "owner/existing", r"refused owner/existing \(403: .*may write there"),
        (TOKEN, "stranger/tales", r'\(403: .*"stranger"\); check the owner'),
        (TOKEN, "owner/my tales", "is no repository name"),
        (TOKEN, 'owner/a"b/c', "is no repository name"),
    ],
)
def test_a_refusal_says_why(cli, hub, save, monkeypatch, token, repo, reason):
    hub.seed("owner/existing", {}, private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    assert re.search(reason, failure(cli("push", save()[1], repo)))
    assert not any(repo.files for repo in hub.models.values())


def test_a_card_with_broken_metadata_is_refused_with_the_hubs_reason(cli, hub, save):
    _, folder = save()
    (folder / "README.md").write_text("---\nlicense: [mit\n---\n")
    assert "Invalid metadata in README.md" in failure(cli("push", folder, "owner/tales"))


@pytest.mark.parametrize("step", ["create", "preupload", "commit"])
def test_a_dropped_connection_uploads_nothing_and_a_second_try_works(cli, hub, save, monkeypatch, step):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's own retries
    _, folder = save()
    hub.hang_up_on = step
    with pytest.raises(RuqLMError, match=f"the connection to {hub.url} failed .* push again"):
        push_model(folder, "owner/tales")
    assert not any(repo.files for repo in hub.models.values())
    hub.hang_up_on = None
    assert cli("push", folder, "owner/tales").code == 0


def test_offline_mode_is_named(cli, hub, save, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in failure(cli("push", save()[1], "owner/tales"))


@pytest.mark.parametrize("card", ["---\nbase_model: runs/base\n---\n", "Trained on {root}/letters.txt"])
def test_a_card_that_names_a_local_path_is_refused(cli, hub, save, card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "base").mkdir(parents=True)
    _, folder = save()
    (folder / "README.md").write_text(card.format(root=tmp_path))
    assert "names the local path" in failure(cli("push", folder, "owner/tales"))
    assert not hub.requests
