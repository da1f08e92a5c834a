"""Parts of the documents of specs."""


def typed(dtype, *shape, **keys):
    return {"shape": list(shape), "dtype": dtype, **keys}
