"""From findings to words, charts, pages and tables, for one report or several."""
