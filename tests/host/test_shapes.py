"""Lists of shapes, as people save them."""

import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.bench.shapes import read_shapes

CONVOLUTION = "batch,side,channels,filters,taps,stride"


@pytest.fixture
def read(tmp_path):
    def specs(content, *options):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes(tmp_path / "a.csv", *options)

    return specs


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfM, N, K\r\n2, 4096, 16\r\n,,\r\n\r\n",
        "m,n,k\r2,4096,16\r",
        'name,k,n,m\n"a, b",16,4096,"2"\nagain,16,4096,2',
        "m;n;k\n2;4096;16\n",
        "sep=;\r\nm;n;k;time (µs);\r\n2,0;4.096;16;1,5;\r\n",
        "m\tn\tk\r\n2\t4,096\t16\r\n".encode("utf-16"),
        "layer,m,n,k\nentrée,2,4096,16\n".encode("cp1252"),
        'm,n,k\n2,"4,096",16\n',
        "m;n;k\n2;4\u202f096;16\n",
        ",m,n,k\n0,2.0,4096.0,16.0\n",
        ",Unnamed: 0,m,n,k,dtype,cublas_tflops\n0,0,2,4096,16,torch.bfloat16,1.5\n",
        "# m,n,k\n2.000000000000000000e+00,4.096000000000000000e+03,1.600000000000000000e+01\n",
        "Shapes of 2024, by size,,\n,,\nm,n,k\n2,4096,16\n",
        "m,n,k,bias note,transposed,batch,dtype\n2,4096,16,yes,,1,\n",
    ],
)
def test_a_file_as_people_save_it_is_the_clean_one(read, content):
    assert read(content) == read("m,n,k\n2,4096,16\n")


def test_a_products_columns_change_the_work_and_the_name(read):
    specs = read("m,n,k,Data Type,out_dtype,batch\n2,8,16\n2,8,16,fp16\n2,8,16,,f32\n2,8,16,,,3\n")
    assert {
        each.name: (each.inputs[0].dtype, each.outputs[0].dtype, each.weights[0].shape) for each in specs
    } == {
        "2x8x16": (DType.BF16, DType.BF16, (8, 16)),
        "2x8x16-f16": (DType.F16, DType.F16, (8, 16)),
        "2x8x16-to-f32": (DType.BF16, DType.F32, (8, 16)),
        "2x8x16-batch3": (DType.BF16, DType.BF16, (3, 8, 16)),
    }
    assert specs[-1].outputs[0].shape == (3, 2, 8)


def test_a_convolutions_columns_change_the_work_and_the_name(read):
    rows = ("1,1,1", "4", ",0", ",,2", ",,,wgrad", "8,,,dgrad,f32")
    specs = read(
        f"{CONVOLUTION},groups,pad,dilation,direction,dtype\n"
        + "\n".join(f"1,9,8,16,3,1,{row}" for row in rows)
    )
    found = {each.name.removeprefix("1x9x8x16x3x1"): each for each in specs}
    assert {
        name: (each.outputs[0].shape, *(w.shape[1] for w in each.weights)) for name, each in found.items()
    } == {
        "": ((1, 9, 9, 16), 8),
        "-groups4": ((1, 9, 9, 16), 2),
        "-padding0": ((1, 7, 7, 16), 8),
        "-dilation2": ((1, 9, 9, 16), 8),
        "-wgrad": ((16, 8, 3, 3),),
        "-f32-groups8-dgrad": ((1, 9, 9, 8), 1),
    }
    assert "padding=2, dilation=2" in found["-dilation2"].document["ops"]["y"]
    assert found["-f32-groups8-dgrad"].outputs[0].dtype is DType.F32


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "must name the columns"),
        ("m n k\n1 2 3\n", "with commas, semicolons or tabs"),
        ("1,2,3\nm,n,k\n4,5,6\n", "a row above the shapes"),
        (b"PK\x03\x04...", "save the sheet as CSV"),
        ("m,n,k\n", "lists no products"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: columns 1 and 4 are both 'm'"),
        ("m,n,k,dtype,precision\n1,2,3,f16,f32\n", "both 'dtype'"),
        *(
            (f"m,n,k,{name}\n1,2,3,4\n", f"line 1: the column '{name}' may")
            for name in ("groups", "trans_a", "bias", "m.1")
        ),
        (f"{CONVOLUTION},width\n1,8,8,8,3,1,4\n", "the column 'width' may change the work"),
        ("m,n,k,dtype\n1,2,3,f17\n", "line 2: unknown dtype 'f17'"),
        (f"{CONVOLUTION},direction\n1,8,8,8,3,1,back\n", "line 2: unknown direction"),
        (f"{CONVOLUTION},groups\n1,8,8,8,3,1,3\n", "line 2: 3 groups must divide"),
        (f"{CONVOLUTION},padding\n1,2,8,8,3,1,0\n", "line 2: a window of 3 does not fit"),
        ("title\n\nm,n,k\n1,2,3\n1,2\n", "line 5: k must be a whole number, not ''"),
        *(
            (f"m,n,k\n1,2,{cell}\n", "line 2: k must be a whole")
            for cell in ("-3", "2.5", "4.096", "nan", "9" * 5000)
        ),
        (b"m,n,k\n1,2,3\xff\n", "line 2: k must be a whole"),
        ("m;n;k\n1;4.000;3\n", "line 2: n is '4.000', which could mean 4 or 4000"),
        ("m,n,k\n1,4.10E+03,3\n", "may have been rounded"),
        ("m,n,k\n1,2,3\n0,2,3\n", "line 3: a size of 0"),
        ("m,n,k\n1,4,096,3\n", "line 2: there are 4 cells under 3 headings"),
        ("m,n,k,\n1,1,536,3\n", "line 2: column 4 holds '3' under no heading"),
        ("m,n,k,note\n1,4,096,3\n", "a comma has split"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6,\n', "line 2: .*quot"),
        ("m,n,k\n" + "1,2,3\n" * 10_001, "at most 10,000"),
        ("m,n,k\n1,2,3" + "\n" * (4 << 20), "at most 4 MiB"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_list_names_its_file_and_cause(read, content, message):
    with pytest.raises(InputError, match=f"a.csv: .*{message}"):
        read(content)
