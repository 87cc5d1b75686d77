"""Writes an input as its difference from an earlier one, and rebuilds it from that.

An agent's next input is mostly its last one, with a reply added. So each text of each argument is
compared with its counterpart, and only what lies between their common prefix and suffix is kept.
"""

from collections.abc import Mapping, Sequence
from zlib import crc32

from retoma._payloads import wire
from retoma._payloads.encoded import as_encoded
from retoma._payloads.signature import Call, name_of
from retoma.v1.history_pb2 import Arguments, StepInput

# Each argument's JSON and traits, by its name or else its place.
Texts = Mapping[str | int, Sequence[bytes]]

_FIRST_BLOCK = 256


def texts_of(values: Sequence[bytes], *, with_traits: bool = True) -> Texts:
    return {
        name_of(data) or place: (data, as_encoded(data).traits.encode() if with_traits else b"")
        for place, data in enumerate(values)
    }


def difference(call: Call, texts: Texts, base: int, earlier: Texts) -> StepInput:
    """Describe a call, whose texts are given, by those of the step `base`."""
    found = StepInput(base=base)
    outline = found.outline
    outline.origin, outline.owner = call.origin, call.owner
    for data in call.defaults:
        wire.write(outline.defaults.add(), data)
    for data, (key, both) in zip(map(as_encoded, call), texts.items(), strict=True):
        outline.values.add(name=data.name, checked=data.checked, by_keyword=data.by_keyword)
        for new, old in zip(both, earlier.get(key, (b"", b"")), strict=True):
            prefix = shared_bytes(old, new, min(len(old), len(new)), from_end=False)
            suffix = shared_bytes(old, new, min(len(old), len(new)) - prefix, from_end=True)
            middle = bytes(memoryview(new)[prefix : len(new) - suffix])
            found.texts.add(prefix=prefix, suffix=suffix, middle=middle, checksum=crc32(new))
    return found


def sizes_of(given: StepInput) -> list[int]:
    """Return the size of each JSON text in the input that this describes."""
    return [it.prefix + len(it.middle) + it.suffix for it in given.texts[::2]]


def rebuild(chain: Sequence[StepInput], earlier: Texts) -> tuple[Arguments, Texts]:
    """Apply each difference in turn. Raises `ValueError` unless the result is what was written."""
    if not chain[-1].texts:
        return chain[-1].outline, {}
    texts = {key: [bytearray(text) for text in both] for key, both in earlier.items()}
    for link in chain:
        before, texts, splices = texts, {}, iter(link.texts[:])
        for place, value in enumerate(link.outline.values[:]):
            key = value.name or place
            texts[key] = before.get(key) or [bytearray(), bytearray()]
            for text, splice in zip(texts[key], splices, strict=False):
                # In place, so that a long chain costs no more than its middles and suffixes.
                text[splice.prefix : len(text) - splice.suffix] = splice.middle
    last, arguments = chain[-1], Arguments()
    found = [crc32(text) for both in texts.values() for text in both]
    if found != [splice.checksum for splice in last.texts]:
        raise ValueError("a stored input does not match its checksum")
    arguments.CopyFrom(last.outline)
    for value, (body, traits) in zip(arguments.values, texts.values(), strict=True):
        wire.set_text(value, body.decode())
        value.traits = traits.decode()
    return arguments, {key: [bytes(text) for text in both] for key, both in texts.items()}


def shared_bytes(old: bytes, new: bytes, most: int, *, from_end: bool) -> int:
    """Count the bytes, up to `most`, that two texts share at one end, in a few comparisons."""
    view, count, block, growing = memoryview(old), 0, _FIRST_BLOCK, True
    while block := min(block, most - count):
        if from_end:
            end = len(old) - count
            same = new.endswith(view[end - block : end], 0, len(new) - count)
        else:
            same = new.startswith(view[count : count + block], count)
        count += block * same
        growing &= same
        block = block * 4 if growing else block if same else block // 2
    return count
