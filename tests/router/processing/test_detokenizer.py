from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from router.processing.detokenizer import Detokenizer, StopFilter
from tests.support.models import byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer


def sentencepiece():
    """Decodes as the tokenizers of Llama 2 and Mistral do."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256, "▁two": 257, "s": 258}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return tokenizer


def stream(tokenizer, tokens, preceding=()):
    detokenizer = Detokenizer(tokenizer, preceding)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@given(st.binary() | st.text().map(str.encode), st.binary(max_size=6) | st.text(max_size=3).map(str.encode))
def test_streamed_text_equals_the_whole_text_even_for_broken_utf8(answer, prompt):
    assert stream(BYTES, list(answer), list(prompt)) == answer.decode(errors="replace")


STRAY = [b"\xff", b"\x9f", b"\xf0\x9f", b"\xf0\x9f\x98", b"\x80\xf0", b"\x9f\x98\x80\xf0", b"\xef\xbf\xbd", b"a", b""]


def with_longer_tokens(pieces):
    """A byte-level vocabulary whose further tokens straddle characters. The empty one is special."""
    spelling = {byte: BYTES.id_to_token(byte) for byte in range(256)}
    names = ["".join(spelling[byte] for byte in piece) for piece in pieces if piece]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


@given(st.lists(st.tuples(st.integers(0, len(STRAY) - 1), st.sampled_from([1, 1, 2, 13, 16, 40]))))
def test_long_runs_of_tokens_that_end_no_character_stream_as_they_decode(runs):
    tokens = [token for token, count in runs for _ in range(count)]
    assert stream(with_longer_tokens(STRAY), tokens) == b"".join(STRAY[t] for t in tokens).decode(errors="replace")


def test_such_a_run_is_not_held_back_without_limit():
    detokenizer = Detokenizer(BYTES)
    assert len("".join(map(detokenizer.push, [0xFF] * 1000))) > 980
    tokenizer = sentencepiece()
    tokenizer.add_special_tokens(["</s>"])
    assert stream(tokenizer, [256, *[259] * 100, 257]) == "one two"


def test_a_continuation_keeps_its_leading_space():
    assert stream(sentencepiece(), [257, 258], preceding=[256]) == " twos"
    assert stream(sentencepiece(), [257, 258]) == "twos"
    assert stream(sentencepiece(), [257], preceding=[256, *"鬱鬱".encode()]) == " two"


def test_a_stray_byte_leaves_the_text_before_it_standing():
    assert stream(sentencepiece(), [256, *"é".encode(), 0xFF, 257, 256]) == "oneé\ufffd two one"


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3))
def test_the_cut_does_not_depend_on_how_the_text_is_divided(pieces, stops):
    text = "".join(pieces)
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break

    stop_filter, sent = StopFilter(stops), ""
    for piece in pieces:
        sent += "" if stop_filter.matched else stop_filter.push(piece)
    assert sent + stop_filter.flush() == expected
    assert bool(stop_filter.matched) == any(stop in text for stop in stops)


def test_only_what_could_begin_a_stop_string_is_held_back():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.push(piece) for piece in ("the E", "N", "TRY")] == ["the ", "", "ENTRY"]
