version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # Calls that take or return the same thing share a message.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    # The services' names are part of the public API.
    - SERVICE_SUFFIX
