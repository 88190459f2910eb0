import numpy as np
import onnx
import pytest

import popart

X = np.float32([1, 2])


def test_a_weight_in_a_subgraph_is_one_weight_however_often_it_is_called(builder, start):
    x, inner = builder.addInputTensor("FLOAT", [2], "x"), builder.createSubgraphBuilder()
    w = inner.addInitializedInputTensor(np.float32([3, 4]), "w")
    inner.addOutputTensor(inner.aiOnnx.mul([inner.addUntypedInputTensor(), w]))
    (y,) = builder.aiGraphcore.call(builder.aiGraphcore.call([x], 1, inner), 1, inner)
    assert builder.getTensorShape(y) == [2]
    loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    found = start(builder, [y, "Gradient___w"], loss=loss).run(x=X)
    assert (found[y].tolist(), found["Gradient___w"].tolist()) == ([9, 32], [6, 16])


def test_call_passes_its_own_value_for_an_input_from_the_parent(builder, start):
    x, inner = builder.addInputTensor("FLOAT", [2], "x"), builder.createSubgraphBuilder()
    inner.addInputTensorFromParentGraph(x)
    inner.addOutputTensor(inner.aiOnnx.add([x, x]))
    (y,) = builder.aiGraphcore.call([builder.aiOnnx.neg([x])], 1, inner)
    assert start(builder, [y]).run(x=X)[y].tolist() == [-2, -4]


@pytest.mark.parametrize(("flag", "expected"), [(True, [1, 4]), (False, [2, 4])])
def test_if(builder, start, flag, expected):
    x, condition = (
        builder.addInputTensor("FLOAT", [2], "x"),
        builder.addInputTensor("BOOL", [], "c"),
    )
    then, otherwise = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    then.addInputTensorFromParentGraph(x)
    then.addOutputTensor(then.aiOnnx.mul([x, x]))
    otherwise.addOutputTensor(otherwise.aiOnnx.add([x, x]))
    (y,) = builder.aiOnnx.logical_if([condition], 1, otherwise, then)
    builder.addOutputTensor(y)
    onnx.checker.check_model(builder.getModelProto(), full_check=True)
    assert start(builder, [y]).run(x=X, c=np.array(flag))[y].tolist() == expected


def test_loop(builder, start):
    x, body = builder.addInputTensor("FLOAT", [2], "x"), builder.createSubgraphBuilder()
    _, going, total = (body.addUntypedInputTensor() for _ in range(3))
    body.addOutputTensor(going)
    body.addOutputTensor(body.aiOnnx.mul([total, x]))
    settings = [builder.aiOnnx.constant(np.array(each)) for each in (3, True)]
    (y,) = builder.aiOnnx.loop([*settings, x], 1, body)
    assert start(builder, [y]).run(x=X)[y].tolist() == [1, 16]


def test_packed_sequences_go_through_the_callback_one_by_one(builder, start):
    x, body = builder.addInputTensor("FLOAT", [5], "x"), builder.createSubgraphBuilder()
    rows = body.addUntypedInputTensor()
    body.addOutputTensor(body.aiOnnx.add([rows, body.aiOnnx.reducesum([rows], [1])]))
    runs = [builder.aiOnnx.constant(np.uint32(each)) for each in ([0, 2], [2, 3])]
    y = builder.aiGraphcore.packedDataBlock([x, *runs, *runs], [3], 6, 1, body)
    found = start(builder, [y]).run(x=np.float32([1, 2, 3, 4, 5]))[y]
    assert found.tolist() == [4, 5, 15, 16, 17, 0]
