# A service that sends two types to orders, and reads one from returns.
asyncapi: 2.6.0
info: {title: shop, version: 1.0}
defaultContentType: application/json
channels:
  orders:
    subscribe:
      message:
        oneOf:
          - $ref: '#/components/messages/first'
          - name: Paid
            payload: {type: object}
  returns:
    publish:
      message:
        $ref: '#/components/messages/Placed'
components:
  messageTraits:
    placed: {name: Placed}
  messages:
    first:
      name: Overridden
      traits: [$ref: '#/components/messageTraits/placed']
      payload: {$ref: '#/components/schemas/placed'}
    Placed:
      payload:
        type: object
        required: [value]
        properties:
          value: {type: integer, format: int32}
  schemas:
    placed:
      type: object
      required: [value]
      properties:
        value: {type: integer, format: int32, examples: [1]}
        since: {enum: [2026-01-02]}
        404: {type: string}
        parent: {$ref: '#/components/schemas/placed'}
