"""One vLLM engine with a tiny Qwen2.5-VL, which has M-RoPE, and one slot for LoRA, against `transformers` and PEFT.

A process holds one vLLM, so `make test-vllm-engine` gives this file its own, with the stand-in for torchvision.
"""

import asyncio
import io
import threading
from contextlib import closing
from dataclasses import replace
from unittest.mock import DEFAULT, Mock, patch

import peft
import PIL.Image
import pytest
import torch
import transformers

from kvbaton_core.adapters import Adapter
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.factory import load_engine
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.errors import SetupError
from kvbaton_core.hashing import image_hash
from kvbaton_core.image_processor import ImageError
from kvbaton_core.jobs import Image, Priority, Refused, Started
from tests.support.architectures import Architecture
from tests.support.engines import BLOCK, TOKEN_BYTES, new_job, prompt_of, read_kv, run_to_the_end, tokens_in, write_kv
from tests.support.images import picture
from tests.support.models import BOS, EOS, TINY, VOCAB_SIZE, byte_tokenizer

MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
OPEN, PAD, CLOSE, VIDEO = range(VOCAB_SIZE, VOCAB_SIZE + len(MARKERS))
PAGES, STEP_TOKENS, ANSWER = 24, 96, 8
QWEN2_5_VL = Architecture(
    "Qwen/Qwen2.5-VL-7B-Instruct",
    {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        **TINY,
        "vocab_size": VIDEO + 1,
        "hidden_size": 128,
        "tie_word_embeddings": False,
        "vision_start_token_id": OPEN,
        "image_token_id": PAD,
        "vision_end_token_id": CLOSE,
        "video_token_id": VIDEO,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "vision_config": {
            "depth": 1,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 128,
            "fullatt_block_indexes": [0],
        },
    },
)
WIDE = (8 * 28, 5 * 28)  # 40 tokens
RED, BLUE, TALL = picture("red", WIDE), picture("blue", WIDE), picture("green", (3 * 28, 7 * 28))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = QWEN2_5_VL.save(tmp_path_factory.mktemp("vision")), byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer.save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil(min_pixels=28 * 28, max_pixels=64 * 28 * 28).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vision_engine(folder):
    arguments = {"block_size": BLOCK, "max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 8, "dtype": "float32"}
    arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": (PAGES + 1) * BLOCK * TOKEN_BYTES}
    arguments |= {"language_model_only": False, "disable_chunked_mm_input": True, "limit_mm_per_prompt": {"image": 3}}
    arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": 8}
    on_pillow = patch("transformers.models.auto.image_processing_auto._resolve_backend", return_value="pil")
    with on_pillow, closing(load_engine(Checkpoint.open(folder), VllmOptions(arguments))) as engine:
        yield engine


@pytest.fixture
def engine(vision_engine):
    yield vision_engine
    run_to_the_end(vision_engine)
    assert (vision_engine.stats().active_requests, vision_engine.stats().kv_pages_held) == (0, 0)


@pytest.fixture
def decoder(engine, monkeypatch):
    """Counts the files that are decoded, from empty caches on."""
    forget(engine)
    files = engine.image_processor._files
    monkeypatch.setattr(files, "load_bytes", Mock(wraps=files.load_bytes))
    return files.load_bytes


@pytest.fixture(scope="module")
def expected(folder):
    """Returns a job's greedy answer from `transformers`."""
    base = load_model(folder)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)

    def answer(job, adapter=None):
        model = peft.PeftModel.from_pretrained(load_model(folder), adapter.folder) if adapter else base
        pixels = processor([PIL.Image.open(io.BytesIO(image.data)) for image in job.images], return_tensors="pt")
        prompt, count = torch.tensor([job.prompt]), job.sampling.max_tokens
        inputs = {
            "input_ids": prompt,
            "attention_mask": torch.ones_like(prompt),
            "mm_token_type_ids": (prompt == PAD).int(),
        }
        output = model.generate(
            **inputs, **pixels, max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=EOS
        )
        return output[0, -count:].tolist()

    return answer


@pytest.fixture
def adapter_of(folder, tmp_path):
    def make(name, target_modules=("q_proj", "v_proj"), rank=4):
        config = peft.LoraConfig(r=rank, lora_alpha=32, target_modules=list(target_modules), init_lora_weights=False)
        torch.manual_seed(len(name))
        peft.get_peft_model(load_model(folder), config).save_pretrained(tmp_path / name)
        return Adapter.open(name, tmp_path / name, Checkpoint.open(folder))

    return make


def load_model(folder):
    return transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()


def add(engine, adapter):
    engine.add_adapter(adapter, engine.read_adapter(adapter))
    return adapter


def forget(engine, pixels_only=False):
    engine.image_processor._pixels.clear()
    engine._core.reset_encoder_cache()
    if not pixels_only:
        engine.image_processor._known.clear()


def job_with(engine, *files, before=BLOCK + 5, **options):
    """A job whose prompt has some text, and then each image with a few tokens after it."""
    prompt = [BOS, *prompt_of(before - 2, "text"), *[OPEN, PAD, CLOSE, 1, 2, 3] * len(files)]
    prompt, placed = asyncio.run(engine.image_processor.expand(prompt, [Image(image_hash(it), it) for it in files]))
    images = tuple(replace(image, data=data) for image, data in zip(placed, files, strict=True))
    return replace(new_job(prompt, **{"max_tokens": ANSWER} | options), images=images)


def run(engine, job):
    """Returns the job's tokens, and how many of its prompt's were cached."""
    engine.add(job)
    events = run_to_the_end(engine)
    return tokens_in(events, job), next(event.cached_tokens for event in events if isinstance(event, Started))


def hand_over(engine, job, arrived):
    """Prefills the job, forgets its pixels, and resumes a copy that shares no cache with it. Returns its tokens."""
    engine.prefill(job)
    (first,) = tokens_in(run_to_the_end(engine), job)
    kv = read_kv(engine, job, 0, arrived)
    engine.abort(job.id)
    forget(engine)
    copy = replace(job, id="copy", cache_root=job.cache_root[::-1])
    assert engine.reserve(copy) == 0
    write_kv(engine, copy, 0, arrived, kv)
    engine.resume(copy.id, {0: first})
    return [first, *tokens_in(run_to_the_end(engine), copy)]


def test_a_repeated_image_is_a_cache_hit_and_another_of_its_size_shares_only_the_text_before_it(engine, expected):
    red, blue, again = (job_with(engine, each, TALL, root=b"shared") for each in (RED, BLUE, RED))

    assert red.prompt == blue.prompt
    assert expected(red) != expected(blue)
    assert run(engine, red) == (expected(red), 0)
    assert run(engine, blue) == (expected(blue), BLOCK)
    assert run(engine, again) == (expected(red), len(red.prompt) // BLOCK * BLOCK)


def test_a_next_turn_decodes_only_its_new_image(engine, expected, decoder):
    run(engine, job_with(engine, RED, BLUE, root=b"turns", before=BLOCK + 8))
    forget(engine, pixels_only=True)
    decoder.reset_mock()

    turn = job_with(engine, RED, TALL, root=b"turns", before=BLOCK + 8)
    assert run(engine, turn) == (expected(turn), 2 * BLOCK)
    assert [call.args[0] for call in decoder.call_args_list] == [TALL, RED]  # the hit ended inside the first

    forget(engine, pixels_only=True)
    decoder.reset_mock()
    turn = job_with(engine, RED, BLUE, TALL, root=b"turns", before=BLOCK + 8)
    assert run(engine, turn) == (expected(turn), 4 * BLOCK)
    assert [call.args[0] for call in decoder.call_args_list] == [TALL]


def test_a_handed_over_job_has_its_positions_without_its_pixels(engine, expected, decoder):
    job = job_with(engine, RED, TALL)
    decoder.reset_mock()

    assert hand_over(engine, job, len(job.prompt)) == expected(job)
    assert decoder.call_count == 0


def test_a_failed_transfer_decodes_the_images_that_did_not_arrive(engine, expected, decoder):
    job = job_with(engine, RED, BLUE)
    decoder.reset_mock()

    assert job.images[1].start < 3 * BLOCK < job.images[1].end
    assert hand_over(engine, job, 3 * BLOCK) == expected(job)
    assert [call.args[0] for call in decoder.call_args_list] == [BLUE]


def test_a_job_that_began_from_the_cache_is_recomputed_after_a_preemption(engine, expected):
    run(engine, job_with(engine, TALL, root=b"preempted", before=BLOCK + 9))
    job = job_with(engine, TALL, root=b"preempted", before=BLOCK + 9)
    job, events = replace(job, priority=Priority.BACKGROUND), []
    engine.add(job)
    while len(tokens_in(events, job)) < 2:
        engine.step(events.extend)
    forget(engine)

    engine.add(new_job(prompt_of(PAGES * BLOCK - 2, "takes every page"), max_tokens=2))
    events += run_to_the_end(engine)

    assert events[0].cached_tokens >= job.images[0].end
    assert sum(getattr(event, "tokens", 0) for event in events) >= len(job.prompt)
    assert tokens_in(events, job) == expected(job)


def test_a_paced_prompt_takes_each_image_whole(engine, expected, monkeypatch):
    engine.add(stream := new_job([1], max_tokens=400))
    engine.step(lambda events: None)
    monkeypatch.setattr(engine.pace, "pinned_tokens", 8)
    engine.add(job := job_with(engine, RED, BLUE))
    request, events, chunk_ends = engine._runs[job.id].requests[0], [], set()
    for _ in range(60):
        engine.step(events.extend)
        chunk_ends.add(request.num_computed_tokens)
    engine.abort(stream.id)

    assert tokens_in(events, job) == expected(job)
    assert not any(image.start < end < image.end for image in job.images for end in chunk_ends)


def test_a_background_prompt_that_is_paused_inside_an_image_holds_up_no_other(engine, expected, monkeypatch):
    monkeypatch.setattr(engine._core.scheduler.scheduler_config, "disable_chunked_mm_input", False)
    large = [picture(colour, (8 * 28, 8 * 28)) for colour in ("red", "blue")]  # the encoder's cache holds one
    paused = replace(job_with(engine, large[0], before=STEP_TOKENS - 30), priority=Priority.BACKGROUND)
    job = job_with(engine, large[1], before=STEP_TOKENS + 30)
    engine.add(paused)
    request = engine._runs[paused.id].requests[0]
    while request.num_computed_tokens <= paused.images[0].start:
        engine.step(lambda events: None)
    assert request.num_computed_tokens < paused.images[0].end

    engine.add(job)
    events = run_to_the_end(engine)
    assert [tokens_in(events, each) for each in (job, paused)] == [expected(job), expected(paused)]


def test_other_jobs_run_while_an_image_is_decoded(engine, expected, decoder):
    job, may_go_on = job_with(engine, RED), threading.Event()
    forget(engine)
    decoder.side_effect = lambda data: may_go_on.wait(60) and DEFAULT
    engine.add(job)
    engine.add(text := new_job([1, 2], max_tokens=ANSWER))
    events = []
    while len(tokens_in(events, text)) < ANSWER:
        engine.step(events.extend)
    may_go_on.set()

    assert not tokens_in(events, job)
    assert tokens_in(run_to_the_end(engine), job) == expected(job)


def test_an_image_is_turned_upright_and_laid_on_white(engine):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # turn it clockwise
    clear = picture("green", WIDE, "RGBA", background=(0, 0, 0, 0))
    PIL.Image.open(io.BytesIO(clear)).rotate(90, expand=True).save(turned := io.BytesIO(), "PNG", exif=exif)
    (plain,), (other,) = (job_with(engine, each).images for each in (picture("green", WIDE), turned.getvalue()))

    pixels = [engine.image_processor.pixels(each).result()["pixel_values"].data for each in (plain, other)]
    assert plain.layout == other.layout
    assert torch.equal(*pixels)


@pytest.mark.parametrize(
    ("files", "placeholders", "message"),
    [
        ([RED, BLUE[:200]], 2, "image 2 cannot be read: .*truncated"),
        ([picture("red", (2000, 2))], 1, "image 1 cannot be read: .*aspect ratio"),
        ([RED, BLUE], 1, "the images do not fit the prompt"),
        ([RED] * 4, 4, "the request has 4 images, and the model's limit is 3"),
    ],
    ids=["truncated", "a line", "no placeholder", "too many"],
)
async def test_images_that_the_model_cannot_take_are_an_error_with_the_cause(engine, files, placeholders, message):
    with pytest.raises(ImageError, match=message):
        await engine.image_processor.expand(
            [OPEN, PAD, CLOSE] * placeholders, [Image(image_hash(it), it) for it in files]
        )


@pytest.mark.parametrize(
    ("data", "reason"), [(RED[:200], "truncated"), (TALL, "it takes 21 tokens here")], ids=["cut", "other"]
)
def test_a_job_whose_pixels_cannot_be_had_is_refused_and_the_engine_goes_on(engine, expected, data, reason):
    job = job_with(engine, RED)
    forget(engine)
    engine.add(replace(job, id="bad", images=(replace(job.images[0], data=data),)))

    (refusal,) = run_to_the_end(engine)
    assert isinstance(refusal, Refused)
    assert reason in refusal.reason
    assert run(engine, job) == (expected(job), 0)


@pytest.mark.parametrize(
    ("mode", "kind"), [("P", "PNG"), ("I;16", "PNG"), ("CMYK", "JPEG"), ("P", "GIF"), ("RGB", "MPO")]
)
def test_each_kind_of_file_is_read_and_an_animation_as_its_first_frame(engine, mode, kind):
    first, second = (PIL.Image.open(io.BytesIO(each)).convert(mode) for each in (RED, BLUE))
    frames = {"save_all": True, "append_images": [second]} if kind in ("GIF", "MPO") else {}
    first.save(file := io.BytesIO(), kind, **frames)
    PIL.Image.open(file).convert("RGB").save(plain := io.BytesIO(), "PNG")

    images = job_with(engine, file.getvalue(), plain.getvalue()).images
    assert torch.equal(*(engine.image_processor.pixels(each).result()["pixel_values"].data for each in images))


def test_a_worker_refuses_images_that_were_read_under_other_settings(engine, monkeypatch):
    job = job_with(engine, RED)
    assert engine.why_not(job) is None
    monkeypatch.setattr(engine.image_processor, "_settings", engine.image_processor._settings + 1)
    assert "other settings" in engine.why_not(job)


@pytest.mark.parametrize("limit", ["_most_embeddings", "_most_tokens"])
def test_an_image_that_no_step_could_hold_is_refused(engine, monkeypatch, limit):
    assert getattr(engine.image_processor, limit) == STEP_TOKENS
    monkeypatch.setattr(engine.image_processor, limit, 39)
    with pytest.raises(ImageError, match=r"image 2 takes 40 tokens, .* 39"):
        job_with(engine, TALL, RED)


def test_an_adapter_applies_to_a_prompt_with_an_image_and_is_freed_when_removed(engine, expected, adapter_of):
    adapter, job = add(engine, adapter_of("tuned")), job_with(engine, RED)

    assert run(engine, replace(job, adapter=adapter.hash))[0] == expected(job, adapter) != expected(job)
    assert engine.warm_adapters == (adapter.hash,)
    engine.remove_adapter(adapter.hash)
    assert (engine.warm_adapters, engine._core.list_loras()) == ((), set())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target_modules": ["q_proj", "qkv"]}, r"cannot apply LoRA to .*visual.*qkv"), ({"rank": 9}, "the limit is 8")],
    ids=["the encoder", "too high a rank"],
)
def test_an_adapter_that_vllm_would_not_apply_in_full_is_refused(engine, adapter_of, options, message):
    adapter = adapter_of("refused", **options)
    with pytest.raises(SetupError, match=message):
        add(engine, adapter)
    assert adapter.hash not in engine.adapters


@pytest.mark.parametrize("priority", [Priority.NORMAL, Priority.BACKGROUND])
def test_an_adapter_that_is_never_idle_gives_up_its_slot(engine, adapter_of, priority):
    """In the background its streams sit steps out, and vLLM by itself would then take their slot for free."""
    busy, other = (add(engine, adapter_of(name)) for name in ("busy", "another"))
    job, events = replace(new_job([1, 2], max_tokens=ANSWER), adapter=other.hash), []
    for step in range(5 * ANSWER):
        if step % 3 == 0:
            engine.add(replace(new_job([3], max_tokens=ANSWER), adapter=busy.hash, priority=priority))
        if step == 4:
            engine.add(job)
        engine.step(events.extend)
    for adapter in (busy, other):
        engine.remove_adapter(adapter.hash)

    assert len(tokens_in(events, job)) == ANSWER
