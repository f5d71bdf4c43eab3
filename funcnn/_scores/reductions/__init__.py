"""The reductions of `Scores`. Each passes a function of one tile to `reduce_tiles`.

Each file imports only those listed below it:

    contrastive.py  the contrastive loss, along the rows and the columns at once
    losses.py       the softmax and the sigmoid cross-entropy
    sums.py         sums of scores, or of any other function of a tile
    softmax.py      the online softmax, logsumexp and attention
    attention.py    the steps of attention within one tile
    ranking.py      top-k and ranks
    gather.py       all the scores, or those of listed pairs
"""
