"""transformers' video processors need torchvision. .ci/run shows how these run without CUDA."""

import base64
import json

import pytest
import transformers
from PIL import Image

from structgen.cli import main
from structgen.engine import LLM
from structgen.params import GuidedDecodingParams
from tests.engine.models import SMOLVLM2, save_tiny_vlm
from tests.engine.parity import Case, check_parity, multimodal_reference
from tests.engine.recordings import film, save_film
from tests.engine.support import greedy, guided, output, outputs
from tests.engine.test_images import WHOLE, Figure, asking, picture

pytest.importorskip("torchvision")

FILM = film("red", "green", "blue")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("video"), SMOLVLM2)


@pytest.fixture(scope="module")
def viewer(folder):
    with LLM(folder, device="cpu", in_process=True, mm_processor_kwargs=WHOLE) as engine:
        yield engine


def watching(video):
    return {"prompt": "<video>What is it?", "multi_modal_data": {"video": video}}


def test_smolvlm2_answers_about_a_video_as_transformers_does(tmp_path):
    path = save_film(tmp_path / "film.mp4", film(*["blue"] * 10), 10, "mpeg4", "yuv420p")
    messages = asking({"type": "video_url", "video_url": {"url": str(path)}}, text="What color?")
    with LLM(SMOLVLM2, device="cpu", in_process=True) as llm:
        (result,) = llm.chat(messages, guided(choice=["Red", "Blue", "Green"]), use_tqdm=False)
        assert result.outputs[0].text == "Blue"

        prompt = {"prompt": result.prompt, "multi_modal_data": {"video": film("green")}}
        model, prepare = multimodal_reference(SMOLVLM2)
        check_parity(llm, model, [Case(prompt, 5), Case({"prompt": "One, two,"}, 3)], prepare)


def test_parity_with_videos_pictures_and_text_in_one_batch(viewer, folder):
    image = {"prompt": "<image>What is it?", "multi_modal_data": {"image": picture()}}
    figure = GuidedDecodingParams(json=Figure)
    cases = [Case(watching(FILM)), Case(image), Case({"prompt": "Text"})]
    cases += [Case(watching(FILM[::-1].copy())), Case(watching(FILM), 30, figure)]
    model, prepare = multimodal_reference(folder, **WHOLE)
    first, _, _, backwards, again = check_parity(viewer, model, cases, prepare)
    assert first.prompt_token_ids == backwards.prompt_token_ids
    assert backwards.num_cached_tokens == 0 < again.num_cached_tokens


def test_a_files_frames_are_those_that_transformers_picks(viewer, folder, tmp_path):
    path = save_film(tmp_path / "film.mov", FILM.repeat(7, 0), fps=5)
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def prepare(prompt):
        frames, metadata = transformers.video_utils.load_video(str(path), backend="pyav")
        options = {"video_metadata": [metadata], "do_sample_frames": True}
        return processor(text=prompt["prompt"], videos=[frames], return_tensors="pt", **options)

    model, _ = multimodal_reference(folder)
    (result,) = check_parity(viewer, model, [Case(watching(path))], prepare)
    assert "four frames from a 0:00:04" in processor.decode(result.prompt_token_ids)
    fewer = watching(path) | {"mm_processor_kwargs": {"num_frames": 2}}
    (result,) = viewer.generate(fewer, greedy(1), use_tqdm=False)
    assert "two frames" in processor.decode(result.prompt_token_ids)


def test_every_way_to_give_a_video(viewer, tmp_path):
    path = save_film(tmp_path / "a film.mov", FILM)
    url = "data:video/quicktime;base64," + base64.b64encode(path.read_bytes()).decode()
    pictures = [Image.fromarray(frame) for frame in FILM]
    for videos in (
        [path, path.read_bytes(), url, (FILM, {"fps": 1})],
        [FILM, list(FILM), pictures],
    ):
        results = viewer.chat(
            [asking({"type": "video", "video": each}) for each in videos], greedy(), use_tqdm=False
        )
        text = results[0].prompt
        prompts = [{"prompt": text, "multi_modal_data": {"video": each}} for each in videos]
        answers = [each.outputs[0] for each in results] + outputs(viewer, prompts, greedy())
        assert answers[0].error is None and answers == [answers[0]] * len(answers)
    two = {"prompt": "<video> or <video>?", "multi_modal_data": {"video": [path, FILM[::-1]]}}
    assert output(viewer, two, greedy()).error is None
    with pytest.raises(ValueError, match="<video> tokens"):
        output(viewer, watching(FILM) | {"prompt": "What?"}, greedy())


def test_the_command_line(viewer, folder, tmp_path, capsys):
    path = save_film(tmp_path / "a.mov", FILM)
    wanted = output(viewer, asking({"type": "video", "video": path}), guided(regex="[a-z]{20}"))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "What is this?", "video": "a.mov"}\n')
    common = ["generate", "--model", folder, "--in-process", "--regex", "[a-z]{20}"]
    assert main([*common, "--video", str(path), "What is this?"]) == 0
    assert capsys.readouterr().out.strip() == wanted.text
    assert main([*common, "--input", str(tmp_path / "rows.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == wanted.text
