"""Kazemi and Elqursh's visual QA network, from "Show, Ask, Attend, and Answer" (2017)."""
