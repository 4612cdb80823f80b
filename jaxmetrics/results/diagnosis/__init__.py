"""Notices when a run goes wrong without a NaN, from its reports alone.

The same rules serve the console, which is given one record at a time, and the readers, which are
given a whole log or what is new in it. So a rule only ever looks back, keeps a fixed amount of the
past, and judges any number of reports at once, with the same findings however they were divided.

A false alarm is worse than a miss, since it teaches people to ignore the next one. `keys` therefore
chooses only the keys whose meaning is plain from their names. `rules` judges each of them. `run`
has `Diagnosis`, which feeds the rules, and keeps one finding for each cause.
"""
