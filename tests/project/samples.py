"""Small data files for the examples and their readers."""

TRIPLES_TEXT = "ann\tknows $\\frac{$\tbo\nbo\tlikes\tcy\ncy\tlikes\tann\nann\tlikes\tcy\n"

# With a multiword token, an empty node, a label subtype and text that is not valid TeX.
TREEBANK_TEXT = """\
# text = vámonos al $\\frac{$
1-2\tvámonos\t_\t_\t_\t_\t_\t_\t_\t_
1\tvamos\tir\tVERB\t_\t_\t0\troot\t_\t_
2\tnos\tyo\tPRON\t_\t_\t1\tobj\t_\t_
2.1\tvamos\tir\tVERB\t_\t_\t_\t_\t1:conj\t_
3\t$\\frac{$\t_\tSYM\t_\t_\t1\tobl:arg\t_\t_

1\tvamos\tir\tVERB\t_\t_\t0\troot\t_\t_

"""

DICTIONARY_TEXT = """\
;;; a comment
AB  AE B
ab(1)  EY B IY
#$\\FRAC{$  HH AE SH # with text that is not valid TeX
BA  B AA
"""


def write_files(directory, file_names, text):
    """Write `text` to each file as UTF-8, without translating line endings."""
    for file_name in file_names:
        (directory / file_name).write_bytes(text.encode())
