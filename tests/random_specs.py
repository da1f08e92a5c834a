"""Seeded random specs, over every function of the language, its dtypes, buckets and awkward sizes."""

import random

from kimectl.base.sizes import format_size
from kimectl.spec.check import check_spec

SIZES = (1, 3, 8, 17, 24, 40, 64, 72, 100, 128, 129, 200, 264)
CHANNELS = (1, 3, 8, 16, 20, 64, 72)
ACTIVATIONS = (
    *(f"{name}({{}})" for name in ("relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")),
    *("exp(clamp({}, -2, 1))", "sqrt(abs({}) + 1)", "-({}) / 3", "log(abs({}) + 1)"),
)
BYTES = (("e4m3", "e4m3"), ("e5m2", "e4m3"), ("e4m3", "e5m2"), ("i8", "i8"), ("u8", "i8"), ("i8", "u8"))


class Writer:
    """Each kind of line is a method. It reads the line before it if that fits, and else a new input."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.dtype = self.pick(["bf16"] * 4 + ["f16"] * 4 + ["f32", "f64"])
        self.buckets = {"m": self.pick([[5], [70], [300], [3, 140]]), "n": [self.pick([9, 136])], "b": [3]}
        self.tensors, self.lines, self.read = {"inputs": {}, "weights": {}}, {}, set()
        self.constants = {}

    def chance(self, share=0.5):
        return self.random.random() < share

    def document(self):
        used = {extent for each in self.tensors["inputs"].values() for extent in each["shape"]}
        dims = {name: sizes for name, sizes in self.buckets.items() if name in used}
        outputs = [name for name in self.lines if name not in self.read]
        head = {"dtype": self.dtype, "dims": dims, **self.tensors, "constants": self.constants}
        return head | {"ops": self.lines, "outputs": outputs}

    def new(self, shape, dtype=None, weight=0.8, **keys):
        fixed = all(isinstance(extent, int) for extent in shape)
        section = "weights" if fixed and self.tensors["inputs"] and self.chance(weight) else "inputs"
        name = f"t{sum(map(len, self.tensors.values()))}"
        self.tensors[section][name] = {"shape": list(shape), "dtype": dtype or self.dtype, **keys}
        return name

    def shape_of(self, line):
        document = self.document() | {"ops": self.lines | {"trial": line}, "outputs": None}
        return check_spec(document, "trial").outputs[0].shape

    def operand(self, shape, fits=lambda shape: True):
        earlier = self.shape_of(last := list(self.lines)[-1]) if self.lines else None
        if earlier is not None and _is_declarable(earlier or [1]) and fits(earlier):
            self.read.add(last)
            return last, earlier
        return self.new(shape, weight=0), tuple(shape)

    def leading(self):
        return self.pick([["m"], ["m"], ["b", "m"], [self.pick(SIZES)], [2, "m"]])

    def rows(self):
        return self.operand([*self.leading(), self.pick(SIZES)], lambda shape: shape and shape[-1] in SIZES)

    def add_line(self, kind):
        line = getattr(self, kind)()
        shape = self.shape_of(line)
        for _ in range(self.pick([0, 1, 1, 2]) * _is_declarable(shape or [1])):
            other = self.pick([shape, shape[-1:], (*shape[:-1], 1), ()]) if shape else ()
            if self.chance():
                line = self.pick(ACTIVATIONS).format(line)
            else:
                line = f"({line}) {self.pick('+-*')} {self.new(other, self.pick([None, None, 'f32']))}"
        self.lines[f"y{len(self.lines)}"] = line

    def precision(self):
        return ", precision=tf32" if self.dtype == "f32" and self.chance() else ""

    def linear(self):
        x, (*_, depth) = self.rows()
        w = self.new([self.pick(SIZES), depth])
        return f"linear({self.pick([x, x, f'tanh({x})'])}, {w}{self.precision()})"

    def gated(self):
        (x, (*_, depth)), columns = self.rows(), self.pick(SIZES)
        return "silu(linear({0}, {1})) * linear({0}, {2})".format(
            x, *(self.new([columns, depth]) for _ in "ab")
        )

    def quantized(self):
        depth, half = self.pick([32, 96, 256, 384]), self.dtype if self.dtype == "f16" else "bf16"
        x, scheme = self.new([*self.leading(), depth], half), self.pick(["int4", "fp4", "int8", "fp8"])
        group = {"group": 32} if self.chance(0.3) else {}
        return f"linear({x}, {self.new([self.pick(SIZES), depth], half, 1, quantize=scheme, **group)})"

    def eight_bit(self):
        (first, second), leading, columns, depth = self.pick(BYTES), self.leading(), *self.sizes(2)
        x, scales = self.new([*leading, depth], first), ([*leading, 1], [columns])
        product = self.pick(["linear({}, {})", "matmul({}, {}.T)"]).format(
            x, self.new([columns, depth], second)
        )
        return " * ".join([product, *(self.new(shape, "f32") for shape in scales)])

    def block_scaled(self):
        (first, second), leading, columns, blocks = (
            self.pick(BYTES[:3]),
            self.leading(),
            self.pick(SIZES),
            self.pick([1, 3]),
        )
        x, w = self.new([*leading, 128 * blocks], first), self.new([columns, 128 * blocks], second)
        scales = self.new([*leading, blocks], "f32"), self.new([-(-columns // 128), blocks], "f32")
        return f"scaled_linear({x}, {w}, {', '.join(scales)})"

    def sizes(self, count):
        return [self.pick(SIZES) for _ in range(count)]

    def matmul(self):
        def matrix(batch, rows, columns):
            flipped = self.chance()
            return (
                self.new([*batch, *((columns, rows) if flipped else (rows, columns))], weight=0.3)
                + ".T" * flipped
            )

        batch = self.pick([[], [], ["b"], [2, "b"]])
        rows, columns, depth = (self.pick(["m", "n", *self.sizes(4)]) for _ in range(3))
        first, second = self.pick([(batch, batch), (batch, batch), (batch, []), ([], batch)])
        line = f"matmul({matrix(first, rows, depth)}, {matrix(second, depth, columns)}{self.precision()})"
        if self.chance():
            alpha, beta = self.new([], "f32"), self.pick([0, 0.5, self.new([1])])
            line = f"{alpha} * {line} + {beta} * {matrix(batch, rows, columns)}"
        return f"({line}).T" if self.chance(0.3) else line

    def grouped(self):
        x, (_, depth) = self.operand(
            ["m", self.pick(SIZES)], lambda shape: len(shape) == 2 and shape[1] in SIZES
        )
        groups, columns = self.pick([1, 3, 8, 40]), self.pick(SIZES)
        ends = self.new([groups], "i32", weight=0)
        products = [
            f"grouped_linear({x}, {self.new([groups, columns, depth])}, {ends})"
            for _ in range(self.pick([1, 2]))
        ]
        return " * ".join(products)

    def ragged(self):
        shapes = [self.sizes(2) for _ in range(self.pick([1, 2, 3]))]
        x, ends = self.new(["m", max(depth for _, depth in shapes)]), self.new([len(shapes)], "i32", weight=0)
        return f"grouped_linear({x}, [{', '.join(map(self.new, shapes))}], {ends})"

    def image(self, rank):
        extents = [self.random.randint(5, 36 // rank) for _ in range(rank)]
        channels = self.pick(CHANNELS)
        if not self.lines and self.chance(0.2):
            return self.new(["b", channels, *extents], layout="nchw"), ("b", *extents, channels)
        return self.operand(
            ["b", *extents, channels],
            lambda shape: len(shape) == rank + 2 and all(each in range(5, 73) for each in shape[1:]),
        )

    def convolution(self, form=""):
        rank = self.pick([1, 2, 2, 2, 3])
        x, (_, *extents, channels) = self.image(rank)
        groups = self.pick([1, 1, 1, channels, 1 + (channels % 2 == 0)])
        taps, stride, dilation = (
            [self.pick(among) for _ in extents] for among in ([1, 2, 3, 3], [1, 1, 2, 3], [1, 1, 2])
        )
        options = f"{stride}, {[self.pick([0, 1, 2]) for _ in extents]}, {dilation}, {groups}"
        filters = self.pick(CHANNELS) if groups == 1 else groups * self.pick([1, 2])
        w = self.new([filters, channels // groups, *taps])
        forward = f"conv{rank}d({x}, {w}, {options})"
        if not form:
            return forward
        dy = self.new(self.shape_of(forward))
        self.read.discard(x if form == "_dgrad" else "")
        operands, size = (f"{dy}, {w}", extents) if form == "_dgrad" else (f"{x}, {dy}", taps)
        return f"conv{rank}d{form}({operands}, {options}, {size})"

    def data_gradient(self):
        return self.convolution("_dgrad")

    def weight_gradient(self):
        return self.convolution("_wgrad")

    def pooling(self):
        x, (*_, channels) = self.image(2)
        normed = f"batch_norm({x}, {', '.join(self.new([channels], weight=1) for _ in range(4))})"
        return self.pick(
            ["max_pool2d({}, 3, 2, 1)", "max_pool2d({}, [2, 3])", "mean({}, [1, 2])", "mean({}, 1, True)"]
        ).format(self.pick([x, normed]))

    def norm(self):
        x, (*_, columns) = self.rows()
        vectors = [self.new([columns]) for _ in range(self.pick([1, 2]))]
        return f"{'rms' if len(vectors) == 1 else 'layer'}_norm({x}, {', '.join(vectors)})"

    def row(self):
        x, shape = self.operand([*self.leading(), self.pick(["n", "n", 1001, *self.sizes(2)])], bool)
        inner = self.pick([x, f"{x} / 2 + {self.new(shape[-1:])}"])
        function = self.pick(["softmax", "sum", "amax", "mean"])
        if function == "softmax":
            return f"softmax({inner})"
        return self.pick(["{}({})", "{}({}, keepdims=True)", x + " - {}({}, keepdims=True)"]).format(
            function, inner
        )

    def elementwise(self):
        x, shape = self.rows()
        stored = self.pick(["e4m3", "e5m2", "i8", "u8", "i32", "f16", "f64"])
        flipped = f"{x}.T" if len(shape) > 1 else x
        return self.pick(
            [
                f"cast({x} * 16, {stored}) / 16",
                f"{flipped} + 1",
                f"mul_no_nan({x}, {self.new(shape, stored)})",
            ]
        )

    def viewed(self, x, shape):
        """Up to three views of `x` in a row."""
        for _ in range(self.pick([1, 2, 3])):
            axis, rank = self.random.randrange(len(shape)), len(shape)
            extent, kind = shape[axis], self.pick(["slice", "slice", "permute", "reshape"])
            if kind == "permute":
                x = f"permute({x}, {self.random.sample(range(rank), rank)})"
            elif kind == "reshape":
                sizes = [format_size(each) for each in shape]
                if isinstance(extent, int) and extent % 4 == 0 and rank < 5:
                    sizes[axis : axis + 1] = ["4", "-1"]
                else:
                    sizes[axis : axis + 2] = ["-1"]
                x = f"reshape({x}, [{', '.join(sizes)}])"
            else:
                parts = [":1", "-1:", "::2"] + ["0", "-1"] * (rank > 1) + ["None"] * (rank < 5)
                parts += ["8:16", "8:", "1:-1", "3::3"] * 2 * (isinstance(extent, int) and extent > 16)
                x = f"{x}[{':, ' * axis}{self.pick(parts if isinstance(extent, int | str) else [':1'])}]"
            shape = self.shape_of(x)
        return x, shape

    def view(self):
        x, shape = self.rows()
        x, shape = self.viewed(self.pick([x, x, f"tanh({x})"]), shape)
        if shape[-1] in range(200) and self.chance():
            return (
                f"linear({x}, {self.new([24, shape[-1]])})"
                if self.chance()
                else f"rms_norm({x}, {self.new(shape[-1:])})"
            )
        return self.pick([x, x, f"softmax({x})"])

    def stacked(self):
        (x, (*_, depth)), columns = self.rows(), self.pick(SIZES)
        w = self.new([2 * columns, depth])
        return f"gelu(linear({x}, {w}[:{columns}])) * linear({x}, {w}[{columns}:])"

    def concat(self):
        x, shape = self.rows()
        axis = self.random.randrange(len(shape))
        other = [
            self.pick([1, 8, 17]) if at == axis else self.pick([each, each, 1])
            for at, each in enumerate(shape)
        ]
        parts = [x, self.new(other), f"relu({x})"][: self.pick([2, 3])]
        return f"concat([{', '.join(self.random.sample(parts, len(parts)))}], axis={axis})"

    def embedding(self):
        leading, columns = self.leading(), self.pick([[], [3, 8], *([size] for size in self.sizes(4))])
        ids = self.new(leading, self.pick(["i64", "i32", "u8"]), weight=0)
        line = f"embedding({self.pick([ids, f'{ids} + 2'])}, {self.new([self.pick([9, 300]), *columns])})"
        if self.chance(0.3):
            self.constants[name := f"c{len(self.constants)}"] = [self.random.randrange(5) for _ in range(300)]
            return f"{line} + embedding(embedding({ids}, {name}), {self.new([5, *columns])})"
        return f"layer_norm({line}, {self.new(columns[-1:])})" if columns and self.chance() else line

    def rope(self):
        leading, size = self.leading(), self.pick([8, 20, 64, 128])
        x, positions = self.new([*leading, self.pick([1, 3]), size]), self.new(leading[-1:], "i64", weight=0)
        options = self.pick(
            ["", ", theta=160000", ", interleaved=True", ", size=4", f", size={size // 4 * 2}"]
        )
        return f"rope({x}, {self.pick([positions, f'arange({leading[-1]})'])}{options})"

    def choice(self):
        x, shape = self.operand([*self.leading(), self.pick(["n", 1001, *self.sizes(2)])], _is_declarable)
        y, flags = self.new(shape[-1:]), self.new(shape, "bool")
        condition = self.pick(
            [f"{x} {self.pick(['<', '<=', '>', '>=', '!='])} {y}", f"({x} > 0.1) & ~{flags}"]
        )
        return self.pick(
            [
                f"where({condition}, {x}, {y})",
                f"where(({condition}) | {flags}, 1.0, {x})",
                f"where(arange({shape[-1]}) == argmax({x}, keepdims=True), 2.0, {x})",
                f"argmax({x}) / 64",
            ]
        )

    def packed(self):
        x, ends = self.new(["m", *self.pick([[], [3, 8], *([size] for size in self.sizes(4))])]), self.ends()
        function = self.pick(["sum", "mean", "amax", "first", "last"])
        return f"{function}({self.pick([x, f'tanh({x})'])}, ends={ends})"

    def ends(self):
        return self.new([self.pick(["b", 1, 5])], "i32", weight=0)

    def attention(self):
        heads, size, is_packed = self.pick([(2, 2), (4, 1)]), self.pick([20, 32, 64]), self.chance()
        leading = ["m"] if is_packed else ["b", "m"]
        whole = self.new([*leading, heads[0] + 2 * heads[1], size])
        cuts = f":{heads[0]}", f"{heads[0]}:{sum(heads)}", f"{sum(heads)}:"
        options = self.random.sample(["causal=True", "window=7", "softcap=3", "scale=0.1"], 2)
        if is_packed:
            options += [f"ends={self.ends()}", f"bias={self.new([1, 300, 300])}"][: self.pick([1, 2])]
        else:
            options += [f"mask={self.new(['b', 'm'], 'bool')}[:, None, None]", f"bias={self.new(['m'])}"][
                : self.pick([0, 1, 2])
            ]
        return f"attention({', '.join([*(f'{whole}[..., {cut}, :]' for cut in cuts), *options])})"


def _is_declarable(shape):
    return bool(shape) and not any(isinstance(extent, tuple) for extent in shape)


KINDS = (
    *("linear", "gated", "quantized", "eight_bit", "block_scaled", "matmul", "grouped", "ragged"),
    *("convolution", "data_gradient", "weight_gradient", "pooling", "norm", "row", "elementwise"),
    *("view", "stacked", "concat", "embedding", "rope", "choice", "packed", "attention"),
)


def random_spec(seed, lines=2):
    """A document, and sizes for two calls. Successive seeds start with each kind in turn."""
    writer = Writer(seed)
    writer.add_line(KINDS[seed % len(KINDS)])
    for _ in range(1, lines):
        writer.add_line(writer.pick([*KINDS, "matmul", "row"]))
    document = writer.document()
    largest = {name: sizes[-1] for name, sizes in document["dims"].items()}
    return document, [largest, {name: writer.random.randint(1, size) for name, size in largest.items()}]
