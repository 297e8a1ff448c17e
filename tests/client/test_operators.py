"""Operators and indexing, against NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import M, raises

from cluster import CallError, Tensor

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "lt",
    "le",
    "gt",
    "ge",
]
UNARY = ["neg", "pos", "abs", "invert"]
FEW_DIMENSIONS = {"min_dims": 0, "max_dims": 3, "min_side": 0, "max_side": 3}


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory):
    with tf_cluster_factory({"worker": 2}, network="proxied") as running:
        yield running


@pytest.fixture(scope="module")
def client(tf_cluster_factory):
    with tf_cluster_factory({"worker": 2}) as running:
        yield running.connect()


def evaluate(client, how, function, *operands):
    """Arrays become tensors or variables on worker:1, unless they are in a tuple."""
    make = client.variable if how == "variable" else client.tensor
    values = [make(one, "worker:1") if isinstance(one, np.ndarray) else one[0] for one in operands]
    if how == "traced":
        result = client.function(lambda: function(*values))()
    else:
        with client.options(asynchronous=how == "asynchronous"):
            result = function(*values)
    assert isinstance(result, Tensor) and result.task == "worker:1"
    return np.asarray(result)


def check(client, how, function, *operands):
    plain = [one if isinstance(one, np.ndarray) else one[0] for one in operands]
    try:
        with np.errstate(all="ignore"):
            wanted = np.asarray(function(*plain))
    except TypeError, OverflowError:
        with pytest.raises(CallError):
            evaluate(client, how, function, *operands)
        return
    got = evaluate(client, how, function, *operands)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (function, operands)
    if wanted.dtype.kind in "fc":
        np.testing.assert_allclose(got, wanted, rtol=100 * np.finfo(wanted.dtype).eps, atol=1e-6, err_msg=str(operands))
    else:
        np.testing.assert_array_equal(got, wanted, err_msg=str(operands))


def is_comparable(name, a, b):
    """But for the cases that docs/client.md lists."""
    kinds = np.asarray(a).dtype.kind + np.asarray(b).dtype.kind
    if name in ("lt", "le", "gt", "ge"):
        types = {getattr(one, "dtype", np.dtype(bool)) for one in (a, b)}
        return "c" not in kinds and not (np.dtype("uint64") in types and any(one.kind == "i" for one in types))
    if name in ("floordiv", "mod") and "f" not in kinds:
        return np.all(np.asarray(b) != 0)
    if name == "pow":
        return np.all(np.asarray(a) != 0) if "c" in kinds else "f" in kinds or np.all(np.asarray(b) >= 0)
    return "c" not in kinds or name != "truediv" or np.all(np.asarray(b) != 0)


def numbers(dtype, shape):
    dtype = np.dtype(dtype)
    if dtype.kind in "fc":
        values = st.sampled_from([0, 1, -1, 0.1, 2.5, -3, 7, *([1j, 2 - 1j] if dtype.kind == "c" else [])])
    else:
        values = arrays.from_dtype(dtype) | st.integers(0, 9)
    return arrays.arrays(dtype, shape, elements=values.map(dtype.type))


@pytest.mark.parametrize("name", BINARY + UNARY)
def test_every_operator_on_every_type(client, name):
    for dtype in DTYPES:
        a, b = np.array([[100, -7], [0, 3]]).astype(dtype), np.array([[3, 2], [70, 1]]).astype(dtype)
        if name in UNARY:
            check(client, "eager", getattr(operator, name), a)
        elif is_comparable(name, a, b) and not (name == "pow" and a.dtype.kind == "c"):
            check(client, "eager", getattr(operator, name), a, b)


HOW = st.sampled_from(["eager", "variable", "traced", "asynchronous"])


@pytest.mark.skipif(np.__version__ < "2", reason="the types are those of NumPy 2")
@settings(max_examples=400)
@given(st.data(), st.sampled_from(BINARY), HOW)
def test_operators_give_what_numpy_gives(client, data, name, how):
    signature = {"signature": np.matmul.signature} if name == "matmul" else {"num_shapes": 2, **FEW_DIMENSIONS}
    shapes = data.draw(arrays.mutually_broadcastable_shapes(**signature)).input_shapes
    a, b = (data.draw(numbers(data.draw(st.sampled_from(DTYPES)), shape)) for shape in shapes)
    others = [b, (b,), (b.tolist(),) if b.size else b]
    scalars = [(2,), (-3,), (300,), (0.5,), (True,), (np.float32(2),)]
    if name == "matmul":
        operands = data.draw(st.sampled_from([(a, b), ((a,), b), (a, (b,))]))
    else:
        operands = data.draw(st.permutations([a, data.draw(st.sampled_from(others + scalars))]))
    assume(is_comparable(name, *(one if isinstance(one, np.ndarray) else one[0] for one in operands)))
    # Powers of large numbers differ by more than a few roundings.
    assume(name != "pow" or max(np.abs(one.real.astype(float)).max(initial=0) for one in (a, b)) < 10)
    check(client, how, getattr(operator, name), *operands)


@st.composite
def keys(draw, shape):
    """Any mixture of parts. The arrays among them all pick two, so that they broadcast."""
    key, axis, has_gap = [], 0, False
    while axis < len(shape) and draw(st.integers(0, 7)):
        kind, size = draw(st.sampled_from("inslamg")), shape[axis]
        if kind == "n":
            key.append(None)
        elif kind == "g" and not has_gap:
            key.append(Ellipsis)
            axis, has_gap = draw(st.integers(axis, len(shape))), True
        elif kind == "m" and np.prod(sizes := shape[axis : axis + draw(st.integers(1, 2))]) >= 2:
            key.append((np.array(draw(st.permutations(range(np.prod(sizes))))) < 2).reshape(sizes))
            axis += len(sizes)
        elif kind in "ila" and size:
            picks = draw(
                arrays.arrays(
                    np.int16, draw(st.sampled_from([(), 1, 2, (3, 1)])), elements=st.integers(-size, size - 1)
                )
            )
            key.append(int(picks.flat[0]) if kind == "i" else picks.tolist() if kind == "l" else picks)
            axis += 1
        else:
            key.append(draw(st.slices(size)))
            axis += 1
    return (*key, *[slice(None)] * (len(shape) - axis) * has_gap)


@settings(max_examples=400)
@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4), HOW, st.booleans())
def test_indexing_gives_what_numpy_gives(client, data, shape, how, has_remote_key):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(data.draw(st.sampled_from(DTYPES)))
    key = data.draw(keys(shape))
    assume(array[key].ndim <= 6 and len(key) <= 6)
    remote = tuple(client.tensor(one, "worker:0") if isinstance(one, np.ndarray) else one for one in key)
    check(client, how, lambda x: x[remote if has_remote_key and not isinstance(x, np.ndarray) else key], array)


@settings(max_examples=60)
@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4), st.booleans())
def test_assigning_to_a_slice_changes_a_variable_as_it_does_an_array(client, data, shape, is_scalar):
    array, key = np.zeros(shape, np.float32), data.draw(arrays.basic_indices(shape, allow_newaxis=True, max_dims=4))
    variable = client.variable(array, "worker:0")
    value = np.array(7) if is_scalar else np.arange(1, array[key].size + 1).reshape(array[key].shape)
    array[key], variable[key] = value, 7 if is_scalar else client.tensor(value, "worker:1")
    np.testing.assert_array_equal(variable.numpy(), array)


def test_what_numpy_does_at_the_edges(client):
    a = np.array([1, -1, 0, np.inf, np.nan, 5.5, -1e300])[:, None]
    for name in ("floordiv", "mod", "truediv", "lt"):
        check(client, "eager", getattr(operator, name), a, np.array([0.1, 0, -2, np.inf, -np.inf, np.nan]))
    x = client.tensor(np.arange(5), "worker:0")
    start = client.tensor(1, "worker:1")
    assert x[start : start + 2].numpy().tolist() == [1, 2]
    assert x[x > 2].numpy().tolist() == x[-(10**30) : 10**30][3:].numpy().tolist() == [3, 4]
    assert (x[[]].shape, x[x > 9].shape, [int(row) for row in x], 3 in x) == ((0,), (0,), [0, 1, 2, 3, 4], True)
    matrix = client.variable(np.ones((2, 3)), "worker:0")
    assert (len(matrix), matrix.ndim, matrix.T.shape, matrix.T.task) == (2, 2, (3, 2), "worker:0")
    assert (client.tensor(["a", "b"], "worker:0")[::-1] + "!").numpy().tolist() == [b"b!", b"a!"]
    word, words = client.tensor("é", "worker:0"), client.variable(["a", "b\0"], "worker:0")
    assert [bool(word == other) for other in ("é", "é".encode(), word, "e", 1, None)] == [True] * 3 + [False] * 3
    assert ((words != ["a", "b"]).tolist(), "b\0" in words, "c" in words) == ([False, True], True, False)


def test_pythons_own_conversions(client):
    x, two = client.tensor([1.0, 2.5, 4.0], "worker:0"), client.tensor(2, "worker:0")
    assert (f"{x[1]:.2f}", round(x[1] / 3, 1), complex(x[0] + 2j)) == ("2.50", np.float32(0.8), 1 + 2j)
    assert (list(range(two)), "abc"[two], [int(part) for part in divmod(two + 5, 2)]) == ([0, 1], "c", [3, 1])
    assert np.arange(5)[client.tensor([3, 1], "worker:0")].tolist() == [3, 1]
    check(client, "eager", operator.pow, np.array([0j, 2j]), np.arange(3)[:, None])
    v, flags = client.variable([0, 0, 0], "worker:0"), client.variable([True, False], "worker:0")
    v[two], v[-two] = 5, 6
    flags += [False, True]
    assert (v.numpy().tolist(), flags.numpy().tolist()) == ([0, 6, 5], [True, True])
    with pytest.raises(TypeError):
        np.add.at(v, [0], 1)


def test_equality_and_numpys_functions_fetch(client):
    x, total = client.tensor([1.0, 4.0], "worker:0"), np.zeros(2)
    total += x
    for value in (x == [1, 0], x != x, np.sqrt(x), np.abs(x), total, np.ones(2) == x):
        assert type(value) is np.ndarray
    assert (np.sum(x), total.tolist()) == (5, [1, 4])


def test_a_variable_changes_in_place(client):
    v = same = client.variable([1.0, 2.0], "worker:0")

    @client.function
    def double(variable):
        variable *= 2

    v += 1
    v -= client.tensor(np.array([1.0, 0.0]), "worker:1")
    v **= 2
    double(v)
    assert v is same and v.numpy().tolist() == [2, 18]
    count = client.variable(1, "worker:0")
    with pytest.raises(CallError, match="float64 does not fit a variable of type int32"):
        count /= 2


@pytest.mark.parametrize(
    ("expression", "error", "words"),
    [
        ("x[2]", IndexError, "index 2 is out of bounds for axis 0 with size 2"),
        ("x[0, [-3]]", IndexError, "index -3 is out of bounds for axis 1"),
        ("x[0, 0, 0]", IndexError, "too many"),
        ("x[..., ...]", IndexError, "only one"),
        ("x[0.5]", IndexError, "an index is an integer"),
        ("x[[True]]", IndexError, "does not match"),
        ("x[::0]", ValueError, "cannot be zero"),
        ("len(x[0, 0])", TypeError, "no length"),
        ("x & x", CallError, "bitwise_and does not work on float32 and float32"),
        ("x + 'a'", CallError, "add does not work"),
        ("x + None", CallError, "add does not work"),
        ("x @ 2", CallError, "scalar"),
        ("x.__setitem__(0, 1)", TypeError, "never changes"),
    ],
)
def test_mistakes_are_named(client, expression, error, words):
    with pytest.raises(error, match=words):
        eval(expression, {"x": client.tensor(M, "worker:0")})


def test_what_only_the_task_can_see_is_its_error(client):
    x = client.tensor([1, 2], "worker:0")
    for mistake in (lambda: x // 0, lambda: x[x], lambda: x[-x - 1], lambda: x + [1, 2, 3]):  # noqa: RUF005
        with raises("INVALID_ARGUMENT"):
            mistake()


def test_a_small_value_is_shown_unless_that_would_disturb(cluster):
    client = cluster.connect()
    x, v = client.tensor(M, "worker:0"), client.variable(2, "worker:0")
    assert repr(x) == "<Tensor float32 (2, 2) on worker:0:\n[[1., 2.],\n [3., 4.]]>"
    assert repr(v) == "<Variable int32 () on worker:0: 2>"
    assert repr(client.tensor(np.zeros(101), "worker:0")) == "<Tensor float64 (101,) on worker:0>"
    assert repr(v.handle) == "<Tensor resource () on worker:0>"
    with cluster.pause("worker:0"):
        assert repr(v) == "<Variable int32 () on worker:0>"
    with cluster.fail_rpc("worker:0", "Enqueue", times=1):
        assert repr(x) == "<Tensor float32 (2, 2) on worker:0>"
        with raises("UNAVAILABLE"):
            x.numpy()
    cluster.restart("worker:0")
    assert repr(x) == "<Tensor float32 (2, 2) on worker:0>"
