"""A profile as one HTML page that needs no script and no other file."""

from functools import partial

from kimectl.base.files import StrPath, write_file
from kimectl.bench.page import TEMPLATES, WIDTH, render
from kimectl.profile.breakdown import Profile
from kimectl.profile.tables import launch_tables, timeline_tables
from kimectl.profile.timeline import picture


def write_html(profile: Profile, path: StrPath) -> None:
    page = render(
        TEMPLATES / "profile.html",
        profile=profile,
        launch_tables=partial(launch_tables, profile),
        timeline_tables=timeline_tables,
        picture=picture,
        width=WIDTH,
    )
    write_file(path, page)
