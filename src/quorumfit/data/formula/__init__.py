"""Formulas: from their text to the columns of a design matrix. No part of one is ever run."""
