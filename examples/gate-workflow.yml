# A GitHub Actions workflow that blocks a pull request whose model is worse than the released one.
# Copy it to .github/workflows/, and set the three variables.
name: Model gate
on: pull_request
permissions:
  contents: read
env:
  QUESTIONS: evaluation/questions.jsonl
  RELEASED_MODEL: models/released
  CANDIDATE_MODEL: models/candidate
jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
        with: {lfs: true}
      - uses: actions/setup-python@v6
        with: {python-version: "3.14"}
      - name: Install
        run: pip install --requirement requirements.txt # It must list askwhy.
      - uses: actions/cache/restore@v5
        id: cache
        with:
          path: audit-released
          key: audit-${{ hashFiles('requirements.txt', env.QUESTIONS, env.RELEASED_MODEL) }}
      - name: Audit the released model
        if: steps.cache.outputs.cache-hit != 'true'
        run: askwhy audit "$QUESTIONS" --model "$RELEASED_MODEL" --out audit-released
      # Saved before the gate, so that a failed gate keeps it.
      - uses: actions/cache/save@v5
        if: steps.cache.outputs.cache-hit != 'true'
        with:
          path: audit-released
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - name: Gate the candidate
        run: >-
          askwhy audit "$QUESTIONS" --model "$CANDIDATE_MODEL" --out audit-candidate
          --against audit-released --max-drop 10 --min-score 70 --junit audit-candidate/junit.xml
      - name: Publish the summary
        if: ${{ !cancelled() && hashFiles('audit-candidate/summary.md') != '' }}
        run: cat audit-candidate/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: audit
          path: |
            audit-candidate/report.html
            audit-candidate/junit.xml
