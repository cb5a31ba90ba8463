"""Distractor sentences for the `addsent` attacks, after Jia and Liang (2017).

A distractor states a fake answer to a question that differs from the original in one word or
name. It overlaps lexically with the question but does not contradict the gold answer.
"""
