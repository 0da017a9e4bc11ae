"""The metadata service. It keeps no state outside its database, and never carries an object's bytes.

`messages` and `keeper_messages` are its interface, and `service` says who may send what. Every other module
holds the requests of one subject, as functions that run inside one database transaction.
"""
