"""A search's results, put into words, tables and plots, with answers to the questions that follow from them."""
