# The same service. A part of it is in another file.
asyncapi: 3.0.0
info: {title: shop, version: 1.0.0}
channels:
  placedOrders:
    address: orders
    messages:
      first:
        name: Placed
        traits: [name: Overridden]
        payload:
          schemaFormat: application/schema+yaml;version=draft-07
          schema: {$ref: 'common/schemas.yaml#/placed'}
  returns:
    address: '{queue}'
    parameters:
      queue: {enum: [returns, refunds]}
    messages:
      Placed:
        payload: {$ref: 'common/schemas.yaml#/a~1value'}
operations:
  place:
    action: send
    channel: {$ref: '#/channels/placedOrders'}
    messages: [$ref: '#/channels/placedOrders/messages/first']
  takeBack:
    action: receive
    channel: {$ref: '#/channels/returns'}
