"""A Django service for many customers, each with its own key, tools and monthly budget.

From the root of a clone:

    pip install . django
    export DJANGO_SETTINGS_MODULE=examples.helpdesk.settings
    python -m django migrate --run-syncdb
    python -m django runserver &
    tenuto worker --app examples.helpdesk.worker &

    TOKEN=$(curl localhost:8000/signup -d name=Acme -d api_key=$ANTHROPIC_API_KEY -d plan=pro)
    api() { curl --oauth2-bearer "$TOKEN" "localhost:8000/$@"; }
    api tickets -d text='My kettle came broken.'
    api messages -d thread=1 -d text='Refund whoever got a broken kettle.'  # Prints a run's id.
    api runs/RUN                                                            # Lists its waits.
    api runs/RUN/approve -d wait=WAIT
    api account
    api account -X DELETE
"""
