"""Reading Nsight Compute's source page. The text has the layout of 2025.3, with fewer columns."""

from kimectl.profile.stalls import MOST_LINES, by_line_info, read_samples, worst_lines

HEAD = '"Address","Source","stall_long_sb","stall_selected","stall_barrier","stall_barrier (Not Issued)"'
SASS = f"""==WARNING== of no account
"Kernel Name","f<1, 2>(float *)",
{HEAD}
"0x7f00","      LDG.E R2, [R2.64]","0","9","0","0"
"0x7f10","      FADD R2, R2, 1","1,200","50","0","0"
"0x7f20","      BAR.SYNC 0x0","0","0","300","200"
"0x7f30"," @P0  EXIT","0","0","500","-"
"Kernel Name","g",
{HEAD}
""" + "".join(f'"{hex(0x9000 + 16 * at)}","NOP","{at}","0","0","0"\n' for at in range(9))
LINES = """"File Path","FOLDER/k.py"
"Function Name","f<1, 2>(float *)"
"Line No","Source","Address","Source","# Samples"
"2","y = load("x") + 1","-","-","1559"
"","","0x7f00","      LDG.E R2, [R2.64]","9"
"","","...","...","-"
"","","0x7f10","      FADD R2, R2, 1","1250"
"","","0x7f20","      BAR.SYNC 0x0","300"
"""


def test_stalls_add_up_by_line_and_an_instruction_with_none_stands_for_itself(tmp_path):
    (tmp_path / "k.py").write_text('def f():\n    y = load("x") + 1\n')
    first, _ = read_samples(SASS)
    line, instruction = worst_lines(first, by_line_info(LINES.replace("FOLDER", str(tmp_path))))
    assert (line.place, line.source, line.samples, line.share) == ("k.py:2", 'y = load("x") + 1', 1500, 0.75)
    assert list(line.reasons.items()) == [("long scoreboard", 1200), ("barrier", 300)]
    assert (instruction.place, instruction.source, instruction.share) == ("/*0030*/", "@P0 EXIT", 0.25)


def test_only_the_worst_are_kept():
    stalls = worst_lines(read_samples(SASS)[1], by_line_info(""))
    assert [each.samples for each in stalls] == [8, 7, 6, 5, 4][:MOST_LINES]
    assert worst_lines([], by_line_info("")) == ()
