"""Sequences, optionals and strings."""

import numpy as np
import pytest

X = np.arange(10.0).reshape(5, 2) / 7


def text(*strings):
    return np.array(strings, object)


def test_sequences_come_and_go_as_lists(case):
    model = case("""(seq(double[]) s, double[2] x, int64 at) => (seq(double[]) y, int64 n) {
        longer = SequenceInsert(s, x, at)
        y = SequenceMap(longer, x) <body = b (double[] a, double[2] b) => (double[] c) {
            c = Mul(a, b)
        }>
        n = SequenceLength(y)
    }""")
    for sequence, at in [([X, X[0]], 1), ([X, X[0]], -2), ([X[:2]], 1)]:
        model.check(s=sequence, x=X[1], at=at)
    assert len(model.model.run({"s": [], "x": X[1], "at": 0})["y"]) == 1


@pytest.mark.parametrize("split", ["", ", two", ", sizes"])
def test_gradients_cross_sequences(case, split):
    model = case(f"""(double[5, 2] x) => (double[] y)
        <int64 two = {{2}}, int64[3] sizes = {{1, 2, 2}}> {{
        parts = SplitToSequence(x {split}) last = SequenceAt(parts, two) square = Mul(last, last)
        fewer = SequenceErase(parts) again = SequenceConstruct(square, last)
        a = ConcatFromSequence<axis = 0>(fewer) b = ConcatFromSequence<axis = 0>(again)
        y = Concat<axis = 0>(a, b)
    }}""")
    model.check(x=X)
    model.check_gradients("x", x=X)


def test_a_loop_fills_a_sequence(case):
    model = case("""(int64 m, double[5, 2] x) => (double[] y, seq(double[]) all) {
        none = SequenceEmpty<dtype = 11>()
        all = Loop(m, "", none) <body = b (int64 i, bool go, seq(double[]) s)
            => (bool on, seq(double[]) next) {
            on = Identity(go) row = Gather(x, i) square = Mul(row, row)
            next = SequenceInsert(s, square)
        }>
        y = ConcatFromSequence<axis = -1, new_axis = 1>(all)
    }""")
    model.check(m=3, x=X)
    model.check_gradients("x", m=2, x=X)


def test_an_optional_may_be_none_or_left_out(case):
    model = case("""(optional(double[2]) o, double[2] x)
        => (double[2] y, optional(double[2]) same) {
        has = OptionalHasElement(o) same = Identity(o)
        y = If(has) <
            then_branch = t () => (double[2] a) { e = OptionalGetElement(o) a = Add(x, e) },
            else_branch = e () => (double[2] b) { b = Neg(x) }
        >
    }""")
    model.check(o=X[0], x=X[1])
    model.check(o=None, x=X[1])
    model.check(x=X[1])


@pytest.mark.parametrize(
    ("body", "sequence", "message"),
    [
        ("y = Neg(s)", [X], "Neg.*needs a tensor for 'x', got a sequence"),
        ("y = SequenceLength(at)", [X], "needs a sequence for 'sequence', got the tensor"),
        ("y = SequenceAt(s, at)", [X], r"needs a position in \[-1, 0\], got 1"),
        ("y = SequenceInsert(s, at)", [X], "one element type"),
        ("y = ConcatFromSequence<axis = 0>(s)", [], "empty sequence"),
        ("y = SequenceLength(s)", X, "'s' needs a list of arrays, got ndarray"),
        ("o = Optional() y = OptionalGetElement(o)", [], "got an empty one"),
    ],
)
def test_a_misused_container_is_refused(case, refused, body, sequence, message):
    with refused(message):
        case(f"(seq(double[]) s, int64 at) => (y) {{ {body} }}").model.run({"s": sequence, "at": 1})


def test_other_strings_reuse_the_program(case):
    model = case("""(string[3] x, int64[2] at) => (string[2] y, bool[3] same, bool[3] word) {
        known = Constant<value_strings = ["a", "né", ""]>() end = Constant<value_string = "!">()
        same = Equal(x, known) word = RegexFullMatch<pattern = "[a-z]+">(x)
        chosen = Where(same, known, x) taken = Gather(chosen, at) y = StringConcat(taken, end)
    }""")
    model.check(x=text("a", "né", "b"), at=np.array([1, 2]))
    model.check(x=text("né", "z z", ""), at=np.array([-1, 0]))
    assert len(model.compiled) == 1
    for x in (["a", "b", "c"], np.array([b"a", b"b", b"c"]), np.array(["a", "b", "c"])):
        assert model.model.run({"x": x, "at": [0, 1]})["y"].tolist() == ["a!", "b!"]


@pytest.mark.parametrize(
    ("body", "x", "message"),
    [
        ("y = Identity(x)", [1, 2], "needs an array of strings, got int"),
        ("y = Identity(x)", [b"\xff"], "needs UTF-8"),
        ("y = Add(x, x)", ["a"], "Add.*needs num"),
        ('y = RegexFullMatch<pattern = "(">(x)', ["a"], "cannot read the pattern"),
    ],
)
def test_misused_strings_are_refused(case, refused, body, x, message):
    with refused(message):
        case(f"(string[N] x) => (y) {{ {body} }}").model.run({"x": x})


@pytest.mark.parametrize("attributes", ["", '<delimiter = ",">', "<maxsplit = 1>"])
def test_split(case, attributes):
    model = case(
        f"(string[N] x) => (string[] y, int64[] n) {{ y, n = StringSplit{attributes}(x) }}"
    )
    model.check(x=text("a b  c", "", "d,e,,f", " g"))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_a_text_classifier(case, mode):
    model = case(f"""(string[N] x) => (float[1] y, string[] distinct, float[4] counts)
        <float[4, 1] w = {{1, 2, 3, 4}}> {{
        words = StringNormalizer<case_change_action = "LOWER", stopwords = ["The"], locale = "C">(x)
        counts = TfIdfVectorizer<mode = "{mode}", min_gram_length = 1, max_gram_length = 2,
            max_skip_count = 1, ngram_counts = [0, 2], ngram_indexes = [3, 1, 0, 2],
            pool_strings = ["cat", "sat", "cat", "sat", "sat", "cat"],
            weights = [0.5, 1.0, 2.0, 3.0]>(words)
        y = MatMul(counts, w) distinct = Unique(words)
    }}""")
    inputs = {"x": text("the", "Cat", "sat", "SAT", "down", "cat")}
    counts = model.check(**inputs)["counts"]
    np.testing.assert_array_equal(model.model.gradients(inputs, "y", "w")["w"][:, 0], counts)
    model.check(x=text("THE"))


def test_one_probe_serves_every_iteration_of_a_loop(case):
    """As PyTorch exports `repeat_interleave`."""
    model = case("""(int64 m, double[5, 2] x, int64[5, 2] shapes) => (double[] y) {
        none = SequenceEmpty<dtype = 11>()
        all = Loop(m, "", none) <body = b (int64 i, bool go, seq(double[]) s)
            => (bool on, seq(double[]) next) {
            on = Identity(go) row = Gather(x, i) shape = Gather(shapes, i)
            copies = Expand(row, shape) next = SequenceInsert(s, copies)
        }>
        y = ConcatFromSequence<axis = 0>(all)
    }""")
    model.check(m=5, x=X, shapes=np.array([[2, 1], [1, 1], [3, 1], [1, 2], [2, 2]]))
    assert len(model.compiled) == 2


def test_a_map_may_give_sizes_that_the_data_decides(case):
    model = case("""(seq(float[]) s) => (seq(int64[]) y) {
        y = SequenceMap(s) <body = b (float[] a) => (int64[] c) { k = Floor(a) c = NonZero(k) }>
    }""")
    model.check(s=[X.astype("f"), 3 * X[:2].astype("f")])
    assert len(model.compiled) == 2
