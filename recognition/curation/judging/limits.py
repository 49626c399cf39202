"""Every limit that the judge applies, with its reason.

scripts/studies/measure_judge.py plants faults in real faces, and moves each limit both ways.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    # In deviations of an impostor's cosine above its median, so that they suit any model.
    unlike: float = 3.5
    """Below this, two faces of a label may be two people. Few impostors score so high."""
    plainly_unlike: float = 1.5
    """Below this, a face is no nearer to its label than an impostor would be."""
    clearly_nearer: float = 3.0
    """A face moves to another person only with this lead, which a look-alike seldom has."""
    alike: float = 4.5
    """Above this, two parts are one person. Joining two people is the costliest mistake."""
    apart_in_a_set: float = 2.0
    """Two labels of one set must score this much more, as its makers thought them two people."""
    hard_from: float = 2.0
    """Faces from here up to `hard_to` are hard ones. Below it, other people's pile up."""
    hard_to: float = 4.0
    """Above this, a face fits its label well."""
    highest_for_strangers: float = 2.25
    """However dirty a set is, a face that scores more is not dropped as a stranger."""

    # In a set with no sign of dirt, shares of hard faces.
    some_hard: float = 0.035
    """With more, as among masked faces, no single image moves to another person."""
    many_hard: float = 0.15
    """With more, the model is no judge of this set, and every label stands."""

    share_of_usual: float = 0.45
    """Two parts must reach this share of the usual cosine within a person. Relatives seldom do."""

    # Cosines, which mean about the same for all models.
    surely_one: float = 0.7
    """Two people do not score so high, so a pair that does tells nothing about look-alikes."""
    like_nobody: float = 0.45
    """An image must be this near to a picture of nothing before it may be called no face."""
    may_be_copy: float = 0.9
    """Above this, the pixels of two images are compared."""

    many_strays: int = 5
    """So many strays that resemble each other are no person, but faces that are hard to see."""
    fewest_for_look_alikes: int = 20
    """With fewer labels, a set does not show how alike two of its people can be."""


LIMITS = Limits()
