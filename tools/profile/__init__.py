"""`turnout profile`: what each launch would do on a card, worked out with no card.

    with profiling("h100") as launches:
        turnout.ops.matmul(a, b)
    print(launches[0].bound_us)

Each of these imports only those below it:

    session     takes the simulator's place, with a `device` that stands for the card
    calls       surveys and profiles each launch of a call
    outputs     decides which launches compute their results, and what stands in for the others'
    launch      one launch's figures, from the four below
    survey/     follows every work item through the traced program: its trips, and the boxes that it touches
    sample/     runs a few work items on the simulator: instructions, sectors and bank conflicts
    timeline    deals the work items to multiprocessors
    l2/         plays the boxes through the cache, in the timeline's order
    cards       the cards, as rows of data
"""

from turnout.tools.profile.launch import LaunchProfile
from turnout.tools.profile.session import profiling

__all__ = ["LaunchProfile", "profiling"]
