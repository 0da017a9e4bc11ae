"""How a request reaches a service: the wire format, the socket server, and the two ways to call.

A service is a plain class. `tcp` calls it across sockets, on one path or sprayed over many, and `local` calls it in
this process, behind one interface. Nothing here knows what the requests mean.
"""
