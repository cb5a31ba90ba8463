resources: [../../../templates/model]
nameSuffix: -distilbert
labels: [{pairs: {askwhy/model: distilbert}, includeSelectors: true}]
configMapGenerator:
  - name: askwhy-model
    literals:
      - ASKWHY_MODEL=distilbert/distilbert-base-cased-distilled-squad
      - ASKWHY_REVISION=564e9b582944a57a3e586bbb98fd6f0a4118db7f
