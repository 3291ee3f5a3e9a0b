a/value:
  type: object
  required: [value]
  properties:
    value: {type: integer, format: int32}
placed:
  allOf:
    - $ref: '#/a~1value'
    - properties:
        parent: {$ref: '../version3.yaml#/channels/placedOrders/messages/first/payload/schema'}
