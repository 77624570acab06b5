import base64
import json

import pytest

from structgen.cli import main
from structgen.engine import LLM
from structgen.params import GuidedDecodingParams
from tests.engine.models import save_tiny_audio
from tests.engine.parity import Case, check_parity, multimodal_reference
from tests.engine.recordings import film, save_wav, tone
from tests.engine.support import Person, greedy, guided, output, outputs
from tests.engine.test_images import asking

SOUND = "<|audio_bos|><|AUDIO|><|audio_eos|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_audio(tmp_path_factory.mktemp("audio"))


@pytest.fixture(scope="module")
def listener(folder):
    with LLM(folder, device="cpu", in_process=True, limit_mm_per_prompt={"audio": 2}) as engine:
        yield engine


def hearing(*sounds):
    text = f"{SOUND * len(sounds)}What is it that the quick brown fox hears?"
    return {"prompt": text, "multi_modal_data": {"audio": list(sounds)}}


def test_parity_with_sounds_among_text_requests(listener, folder):
    one, other, two = hearing(tone()), hearing(tone(3000)), hearing(tone(200, 2), tone(900, 0.3))
    person = GuidedDecodingParams(json=Person)
    cases = [Case(one), Case({"prompt": "Text"}), Case(other), Case(two), Case(one, 30, person)]
    model, prepare = multimodal_reference(folder, sampling_rate=16000)
    first, _, second, _, again = check_parity(listener, model, cases, prepare)
    assert first.prompt_token_ids == second.prompt_token_ids
    assert first.outputs[0].token_ids != second.outputs[0].token_ids
    assert second.num_cached_tokens == 0 < again.num_cached_tokens


def test_every_way_to_give_a_sound(listener, tmp_path):
    path = save_wav(tmp_path / "a tone.wav", tone())
    data = base64.b64encode(path.read_bytes()).decode()
    parts = [
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}},
        {"type": "audio_url", "audio_url": {"url": path.as_uri()}},
        {"type": "audio", "audio": tone()},
    ]
    results = listener.chat([asking(part) for part in parts], greedy(), use_tqdm=False)
    sounds = [tone(), (tone(), 16000), [(tone(), 16000)], path, path.read_bytes(), tone(3000)]
    prompts = [{"prompt": results[0].prompt, "multi_modal_data": {"audio": s}} for s in sounds]
    *same, other = [each.outputs[0] for each in results] + outputs(listener, prompts, greedy())
    assert same == [same[0]] * 9 and other != same[0]


def test_what_the_model_cannot_take_fails_alone(listener):
    causes = {
        "limit_mm_per_prompt allows 2": hearing(tone(), tone(), tone()),
        "lasts 3.0 s, and this model hears 2 s": hearing(tone(seconds=3)),
        "video input, and this model takes none": asking({"type": "video", "video": film("red")}),
        "use image, audio, video": {"prompt": "Hi", "multi_modal_data": {"smell": 1}},
        "names no audio": asking({"type": "input_audio", "input_audio": {"format": "wav"}}),
    }
    good, *bad = outputs(listener, [hearing(tone()), *causes.values()], greedy())
    assert good.error is None
    for each, cause in zip(bad, causes, strict=True):
        assert cause in each.error
    with pytest.raises(ValueError, match="limit_mm_per_prompt"):
        LLM("any", limit_mm_per_prompt={"audio": -1})


def test_the_command_line(listener, folder, tmp_path, capsys):
    path = save_wav(tmp_path / "a.wav", tone())
    wanted = output(listener, asking({"type": "audio", "audio": tone()}), guided(regex="[a-z]{20}"))
    (tmp_path / "rows.csv").write_text("q,audio\nWhat is this?,a.wav\n")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "What is this?", "audio": "a.wav"}\n')

    def run(*arguments):
        common = ["generate", "--model", folder, "--in-process", "--regex", "[a-z]{20}"]
        assert main([*common, *map(str, arguments)]) == 0
        return capsys.readouterr().out

    assert run("--audio", path, "What is this?").strip() == wanted.text
    assert json.loads(run("--input", tmp_path / "rows.jsonl"))["text"] == wanted.text
    table = run("--input", tmp_path / "rows.csv", "--template", "{q}")
    assert json.loads(table)["text"] == wanted.text
