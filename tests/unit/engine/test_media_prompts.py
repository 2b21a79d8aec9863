"""What the draft sources see of a prompt with images."""

from types import SimpleNamespace

from spectre_runtime.engine.target.media import text_prompt

VOCABULARY = 100


def test_hashes_and_placeholders_are_left_out():
    media = SimpleNamespace(im_token_id=90, video_token_id=91, audio_token_id=None)
    ids = [5, 1_000_007, 1_000_007, 6, 90, 91, -200, 2**62, 7]
    req = SimpleNamespace(origin_input_ids=ids, multimodal_inputs=media)
    assert text_prompt(req, VOCABULARY) == [5, 6, 7]


def test_a_text_prompt_is_copied_whole():
    req = SimpleNamespace(origin_input_ids=[5, 90, 7], multimodal_inputs=None)
    assert text_prompt(req, VOCABULARY) == [5, 90, 7]
    assert text_prompt(req, VOCABULARY) is not req.origin_input_ids
