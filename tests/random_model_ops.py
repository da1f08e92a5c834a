"""Seeded random specs in which the ops of imported models read each other, views and products."""

from kimectl.base.sizes import format_size
from tests.random_specs import CHANNELS, Writer

_KINDS = ("along", "along", "picked", "remapped", "expanded", "pooled", "resized", "grouped_norm")


class _Writer(Writer):
    def any_tensor(self):
        shape = [
            self.pick(["b", "b", 1, 2, 9]),
            *(self.pick([1, 2, 5, "n"]) for _ in range(self.pick([0, 1, 2]))),
        ]
        x, shape = self.operand([*shape, self.pick([*CHANNELS, "m"])], bool)
        x, shape = self.viewed(x, shape) if self.chance(0.25) else (x, shape)
        return self.pick([x, x, x, f"tanh({x})", f"({x} + {x})"]), shape

    def some_axes(self, shape):
        return self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))

    def along(self):
        x, shape = self.any_tensor()
        axis, keep = self.random.randrange(len(shape)), self.chance()
        name = self.pick(["sum", "mean", "amax", "amin", "logsumexp"])
        return self.pick(
            [
                f"{name}({x}, {self.some_axes(shape)}, {keep})",
                f"{x} - {name}({x}, {self.some_axes(shape)}, True) / 3",
                f"{self.pick(['softmax', 'log_softmax', 'cumsum'])}({x}, {axis})",
                f"{self.pick(['argmax', 'argmin'])}({x}, {axis}, {keep}) / 8",
                f"{self.pick(['any', 'all'])}({x} > 0.3, {self.some_axes(shape)}, {keep}) * 1.5",
            ]
        )

    def picked(self):
        x, shape = self.any_tensor()
        axis, dtype = self.random.randrange(len(shape)), self.pick(["i64", "i32", "u8"])
        if self.chance() or any(isinstance(extent, tuple) for extent in shape):
            return (
                f"index_select({x}, {self.new(self.pick([[], [1], [8], ['b', 3]]), dtype, weight=0)}, {axis})"
            )
        ids = [self.pick([1, 3, 8]) if at == axis else each for at, each in enumerate(shape)]
        return f"gather({x}, {self.new(ids, dtype, weight=0)}, {axis})"

    def remapped(self):
        x, shape = self.any_tensor()
        widths = [[self.pick([0, 0, 0, 1, 8]) for _ in "ab"] for _ in shape]
        mode = self.pick(["value=0.3", "reflect", "edge", "wrap"])
        return self.pick([f"flip({x}, {self.some_axes(shape)})", f"pad({x}, {widths}, {mode})"])

    def expanded(self):
        x, shape = self.any_tensor()
        sizes = [str(self.pick([1, 3, 8])) if each == 1 else format_size(each) for each in (1, *shape)]
        wide = f"expand({x}, [{', '.join(sizes)}])"
        if sizes[-1].isdecimal() and self.chance(0.4):
            return f"linear({wide}, {self.new([24, int(sizes[-1])])})"
        return self.pick([wide, f"sum({wide}, 0)", f"reshape({wide}, [-1])"])

    def any_image(self):
        rank = self.pick([1, 2, 2, 3])
        x, shape = self.image(rank)
        return self.pick([x, x, f"tanh({x})", f"flip({x}, 1)"]), rank, shape

    def pooled(self):
        x, rank, _ = self.any_image()
        window = (
            f"{x}, {[self.pick([2, 3]) for _ in range(rank)]}, {self.pick([1, 2, 3])}, {self.pick([0, 1])}"
        )
        return self.pick(
            [
                f"avg_pool{rank}d({window}, {self.chance()}, {self.chance()})",
                f"max_pool{rank}d({window}, {self.pick([1, 2])}, {self.chance()})",
                f"adaptive_avg_pool{rank}d({x}, {[self.pick([1, 3, 7]) for _ in range(rank)]})",
            ]
        )

    def resized(self):
        x, rank, _ = self.any_image()
        mode = self.pick(["nearest", "nearest_exact", "linear", "cubic", "linear, True", "cubic, scale=1.3"])
        return f"interpolate({x}, {[self.pick([1, 6, 13]) for _ in range(rank)]}, {mode})"

    def grouped_norm(self):
        x, _, (*_, channels) = self.any_image()
        groups = self.pick([each for each in range(1, channels + 1) if channels % each == 0])
        return f"group_norm({x}, {groups}, {self.pick([None, self.new([channels])])}, {self.new([channels])})"


def random_model_spec(seed):
    """A document, and sizes for a call."""
    writer = _Writer(seed)
    writer.buckets["m"] = [writer.pick([5, 70])]
    for kind in (writer.pick([*_KINDS, "linear", "convolution"]), _KINDS[seed % len(_KINDS)]):
        writer.add_line(kind)
    document = writer.document()
    return document, {name: writer.random.randint(1, sizes[-1]) for name, sizes in document["dims"].items()}
