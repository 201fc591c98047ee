"""The files that commands write: policies, tables, plots and the HTML report of a sweep."""
