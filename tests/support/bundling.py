"""Bundles made without a job."""

import veritune as vt


def ship(file, *records):
    made = vt.Database(file.with_suffix(".db"))
    made.add(records)
    made.export(file)
    return file
