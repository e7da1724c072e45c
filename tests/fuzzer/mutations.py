"""Small random changes to bytes, numbers, JSON values and arrays."""

import numpy as np

_BOUNDARY_VALUES = [0, 1, 2, 3, 15, 16, 17, 127, 128, 255, 256, 257, 4096, 65535, 65536]
_LARGE_VALUES = [(1 << bits) + step for bits in (20, 23, 31, 32, 62) for step in (-1, 0, 1)]
_UNEXPECTED_VALUES = [None, True, False, -1, 0.5, -1e30, 1e30, float("nan"), float("inf"), 1 << 70]
_UNEXPECTED_VALUES += ["", "x", "a\nb", "\u0100", "../x", [], [[]], [None], {}, {"x": 1}]
_KEYWORDS = "bytes sequence items image gru lstm auto PNG TIFF BMP PPM IDAT IHDR PLTE"


def mutate_bytes(data, rng):
    """Apply one to three edits. Half of them are near the start, where headers are."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        index = rng.randint(0, min(len(data), rng.choice([24, 200, len(data), len(data)])))
        length = rng.choice([1, 1, 2, 4, 8, rng.randint(1, 64)])
        target_slice, source_index = slice(index, index + length), rng.randint(0, len(data))
        match rng.randrange(10):
            case 0 | 1 | 2 if index < len(data):
                data[index] ^= 1 << rng.randrange(8)
            case 3:
                data[target_slice] = rng.randbytes(length)
            case 4:
                data[target_slice] = bytes([rng.choice([0, 0x7F, 0x80, 0xFF])]) * length
            case 5:
                del data[target_slice]
            case 6:
                del data[index:]
            case 7:
                data[index:index] = data[source_index : source_index + length]
            case 8:
                number = rng.choice(_BOUNDARY_VALUES + _LARGE_VALUES) % 2**32
                data[index : index + 4] = number.to_bytes(4, rng.choice(["little", "big"]))
            case _:
                data[index:index] = rng.randbytes(length)
    return bytes(data)


def mutate_count(count, rng):
    """Return a non-negative integer: usually one near `count`, and rarely a very large one."""
    nearby_values = [
        max(0, count - 1),
        count + 1,
        count // 2,
        count * 2,
        rng.randint(0, 2 * count + 2),
    ]
    return rng.choice(rng.choices([nearby_values, _BOUNDARY_VALUES, _LARGE_VALUES], [12, 6, 1])[0])


def mutate_shape(shape, rng):
    shape, index = list(shape), rng.randint(0, len(shape))
    match rng.randrange(5):
        case 0:
            rng.shuffle(shape)
        case 1:
            del shape[index : index + 1]
        case 2:
            shape.insert(index, rng.randint(0, 4))
        case _:
            shape[index : index + 1] = [
                mutate_count(shape[index] if index < len(shape) else 1, rng)
            ]
    return tuple(shape)


def mutate_value(value, rng):
    """Mutate one element of nested lists and dictionaries, whose leaves may be arrays."""
    if rng.random() < 0.15:
        return rng.choice(_UNEXPECTED_VALUES + _LARGE_VALUES)
    match value:
        case dict() if value:
            key = rng.choice(list(value))
            if rng.random() < 0.1:
                return {name: item for name, item in value.items() if name != key}
            return {**value, key if rng.random() < 0.95 else "x": mutate_value(value[key], rng)}
        case list() | tuple() if value:
            index = rng.randrange(len(value))
            changed = rng.choice([[], [value[index]] * 2, *[[mutate_value(value[index], rng)]] * 3])
            return [*value[:index], *changed, *value[index + 1 :]]
        case bool():
            return not value
        case int():
            return mutate_count(abs(value), rng)
        case float():
            return value * rng.choice([0, -1, 1e-40, 1e-6, 0.5, 2, 1e6, 1e40])
        case str():
            edited = mutate_bytes(value.encode("latin1", "replace"), rng).decode("latin1")
            return rng.choice([edited, edited, rng.choice(_KEYWORDS.split())])
        case np.ndarray():
            return mutate_array(value, rng)
    return rng.choice(_UNEXPECTED_VALUES + _BOUNDARY_VALUES)


def mutate_array(array, rng):
    """Mutate `array`, usually keeping the shape and dtype so that a loader's validation passes."""
    flat = array.flatten()
    if not flat.size or rng.random() < 0.15:
        with np.errstate(all="ignore"):
            cast = array.astype(rng.choice(["u1", "i4", "i8", "f2", "f4", "f8"]))
        return np.array(rng.choice([cast, flat[1:], flat[:0], array[None], array.T]), order="C")
    if flat.dtype.kind == "f":
        maximum = np.finfo(flat.dtype).max
        extremes = [np.nan, np.inf, -np.inf, maximum, -maximum, 0, -1, 1e-30, 6e4, -6e4, 100]
    elif flat.dtype.kind == "b":
        extremes = [False, True]
    else:
        limits = np.iinfo(flat.dtype)
        extremes = [limits.min, limits.max, limits.max // 2, 0, 1, 64, 127]
    index = rng.randrange(flat.size)
    match rng.randrange(4):
        case 0:
            flat[:] = rng.choice(extremes)
        case 1:
            flat[index] = rng.choice(extremes)
        case 2:
            flat[index] = rng.choice(flat)
        case _:
            flat.view(np.uint8)[rng.randrange(flat.nbytes)] ^= (
                flat.dtype.kind == "b" or rng.randrange(1, 256)
            )
    return flat.reshape(array.shape)
