"""How much of each slice is taken."""

from collections.abc import Iterable, Iterator, Mapping

from qpass.corpus.pieces import Piece

Name = str | None
Drawn = dict[Name, list[Piece]]


def mix(
    streams: Mapping[Name, Iterator[Piece]], weights: Mapping[Name, float] | None, tokens: int | None
) -> list[tuple[Name, Piece]]:
    """The slices spread evenly among each other, so that the mix also holds for any first part of it.

    `streams` should have first those likeliest to run out.
    """
    if weights is None:
        assert tokens is not None
        drawn = _evenly(streams, tokens)
    else:
        shares = {name: weights[name] / sum(weights.values()) for name in streams if weights[name]}
        drawn = _as_much_as_fits(streams, shares) if tokens is None else _by_shares(streams, shares, tokens)
    placed = [(index / len(taken), name, each) for name, taken in drawn.items() for index, each in enumerate(taken)]
    return [(name, piece) for _, name, piece in sorted(placed, key=lambda each: each[0])]


def _evenly(streams: Mapping[Name, Iterator[Piece]], tokens: int) -> Drawn:
    """What a small slice cannot give goes to the larger ones."""
    drawn: Drawn = {}
    for name, stream in streams.items():
        drawn[name], _ = _take(stream, tokens // (len(streams) - len(drawn)), name)
        tokens -= _size(drawn[name])
    return drawn


def _by_shares(streams: Mapping[Name, Iterator[Piece]], shares: dict[Name, float], tokens: int) -> Drawn:
    drawn: Drawn = {}
    for name, share in shares.items():
        wanted = _part(share, tokens)
        drawn[name], ran_out = _take(streams[name], wanted, name)
        if ran_out:
            size = _size(drawn[name])
            raise ValueError(
                f"The slice {name!r} has {size:,} tokens, but its {share:.0%} of tokens={tokens} is {wanted:,}. "
                f"Add to it, lower its weight, or ask for at most tokens={int(size / share)}"
            )
    return drawn


def _as_much_as_fits(streams: Mapping[Name, Iterator[Piece]], shares: dict[Name, float]) -> Drawn:
    drawn: Drawn = {}
    total = float(2**60)
    for name, share in shares.items():
        drawn[name], ran_out = _take(streams[name], _part(share, total), name)
        if ran_out:
            total = _size(drawn[name]) / share
    return {name: _take(drawn[name], _part(share, total), name)[0] for name, share in shares.items()}


def _take(stream: Iterable[Piece], budget: int, name: Name) -> tuple[list[Piece], bool]:
    """Pieces up to the budget, and whether they ran out before it. Only unlabelled text is cut to fit."""
    taken: list[Piece] = []
    left = budget
    for piece in stream:
        if piece.size() > left:
            if left and isinstance(piece.content, list) and piece.label is None:
                taken.append(Piece(piece.content[:left]))
            if not taken:
                whose = "the data" if name is None else f"the slice {name!r}"
                raise ValueError(f"A sample of {piece.size():,} tokens does not fit the {budget:,} that {whose} gets")
            return taken, False
        taken.append(piece)
        left -= piece.size()
        if not left:
            break
    return taken, left > 0


def _part(share: float, total: float) -> int:
    return int(share * total + 1e-6)  # 0.29 * 100 is just under 29.


def _size(taken: list[Piece]) -> int:
    return sum(piece.size() for piece in taken)
