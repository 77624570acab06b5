import base64
import io
from typing import Literal

import pytest
from PIL import Image, ImageDraw
from pydantic import BaseModel

from structgen.engine import LLM
from structgen.engine.media.images import load_image
from structgen.params import GuidedDecodingParams
from tests.engine.models import SMOLVLM, save_tiny_vlm
from tests.engine.parity import Case, check_parity, multimodal_reference
from tests.engine.support import greedy, guided, output, outputs

WHOLE = {"do_image_splitting": False}


class Figure(BaseModel):
    color: Literal["blue", "green", "red", "yellow"]
    shape: Literal["circle", "square", "triangle"]


def picture(color="red", size=256):
    image = Image.new("RGB", (size, size), "white")
    ImageDraw.Draw(image).ellipse((size // 6, size // 6, size * 5 // 6, size * 5 // 6), fill=color)
    return image


def data_url(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def asking(*parts, text="What is this?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@pytest.fixture(scope="module")
def tiny_vlm_folder(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def vlm(tiny_vlm_folder):
    with LLM(tiny_vlm_folder, device="cpu", in_process=True, mm_processor_kwargs=WHOLE) as engine:
        yield engine


def test_smolvlm_fills_a_model_from_a_picture_as_transformers_does():
    question = "What are the color and the shape of the figure? Answer in JSON."
    messages = asking(
        {"type": "image_url", "image_url": {"url": data_url(picture())}}, text=question
    )
    with LLM(SMOLVLM, device="cpu") as llm:
        (result,) = llm.chat(
            messages, guided(json=Figure), mm_processor_kwargs=WHOLE, use_tqdm=False
        )
        assert result.outputs[0].parsed == Figure(color="red", shape="circle")

        prompt = {"prompt": result.prompt, "multi_modal_data": {"image": picture("blue")}}
        cases = [
            Case({**prompt, "mm_processor_kwargs": WHOLE}, 6),
            Case({"prompt": "One, two,"}, 4),
        ]
        model, prepare = multimodal_reference(SMOLVLM, **WHOLE)
        check_parity(llm, model, cases, prepare)


def test_parity_with_several_images_among_text_requests(vlm, tiny_vlm_folder):
    one = {"prompt": "<image>What is it?", "multi_modal_data": {"image": picture()}}
    two = {
        "prompt": "<image> or <image>, which is it?",
        "multi_modal_data": {"image": [picture("blue"), picture("green", 90)]},
    }
    figure = GuidedDecodingParams(json=Figure)
    cases = [Case({"prompt": "Text"}), Case(one, 20), Case(two, 7), Case(two, 30, figure)]
    model, prepare = multimodal_reference(tiny_vlm_folder, **WHOLE)
    check_parity(vlm, model, cases, prepare)


def test_a_cached_prefix_is_shared_only_with_the_same_picture(vlm, tiny_vlm_folder):
    def about(color, question):
        text = f"{'Look closely at it. ' * 4}<image>{'Take your time over it. ' * 4}{question}"
        return {"prompt": text, "multi_modal_data": {"image": picture(color)}}

    prompts = [about("red", "What?"), about("red", "And why so?"), about("blue", "What?")]
    model, prepare = multimodal_reference(tiny_vlm_folder, **WHOLE)
    results = check_parity(vlm, model, [Case(each, 4) for each in prompts * 2], prepare)
    first, same, other, *again = (result.num_cached_tokens for result in results)
    assert first == other == 0 and same == 48
    assert again == [len(result.prompt_token_ids) - 1 for result in results[3:]]


def test_every_way_to_give_an_image(vlm, tmp_path):
    path = tmp_path / "a picture.png"
    picture().save(path)
    parts = [
        {"type": "image_pil", "image_pil": picture()},
        {"type": "image", "image": picture()},
        {"type": "image_url", "image_url": {"url": str(path)}},
        {"type": "image_url", "image_url": {"url": path.as_uri()}},
        {"type": "image_url", "image_url": data_url(picture())},
        {"type": "image", "path": path},
        {"type": "image", "image": picture("blue")},
    ]
    results = vlm.chat([asking(part) for part in parts], greedy(2, logprobs=0), use_tqdm=False)
    *same, other = (result.outputs[0].cumulative_logprob for result in results)
    assert same == pytest.approx([same[0]] * 6, abs=1e-4)
    assert other != pytest.approx(same[0], abs=1e-3)


def test_jumping_right_after_a_picture(vlm):
    answer = output(vlm, asking({"type": "image", "image": picture()}), guided(json=Figure))
    assert isinstance(answer.parsed, Figure)


def test_processor_options_of_a_request_come_first(vlm):
    messages = asking({"type": "image", "image": picture()})
    whole, split = (
        vlm.chat(messages, greedy(1), mm_processor_kwargs=options, use_tqdm=False)[0]
        for options in (None, {"do_image_splitting": True})
    )
    assert len(split.prompt_token_ids) > 2 * len(whole.prompt_token_ids)


def test_a_bad_image_fails_alone(vlm, tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    causes = {
        str(tmp_path / "missing.png"): "missing.png: No such file",
        str(tmp_path / "notes.png"): "notes.png is not an image",
        "data:image/png;base64,AAAA": "data URL is not an image",
        "https://example.invalid/cat.png": "is not fetched",
    }
    prompts = [asking({"type": "image_url", "image_url": {"url": url}}) for url in causes]
    prompts.append({"prompt": "No place for it", "multi_modal_data": {"image": picture()}})
    good, *bad, unplaced = outputs(vlm, ["Text", *prompts], greedy())
    assert good == output(vlm, "Text", greedy())
    assert all(cause in each.error for each, cause in zip(bad, causes.values(), strict=True))
    assert unplaced.finish_reason == "error"


def test_a_text_model_refuses_an_image(llm):
    with pytest.raises(ValueError, match="takes only text"):
        output(llm, asking({"type": "image", "image": picture()}), greedy())


def test_photos_are_turned_upright_and_clear_backgrounds_are_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "photo.jpg", exif=exif)
    assert load_image(tmp_path / "photo.jpg").size == (2, 4)
    assert load_image(Image.new("RGBA", (1, 1))).getpixel((0, 0)) == (255, 255, 255)
    assert load_image(Image.new("I;16", (1, 1), 0x8000)).getpixel((0, 0)) == (128, 128, 128)
